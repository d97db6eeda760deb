//! The image that containers run: the official one, or else one built from a local `mongod`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use testcontainers::GenericImage;
use testcontainers::bollard::query_parameters::{
    BuildImageOptionsBuilder, CreateImageOptionsBuilder,
};
use testcontainers::bollard::{Docker, body_full};
use tokio::time::timeout;

use super::DEFAULT_VERSION;
use super::install::{self, Source, report};
use crate::testing::background;
use crate::testing::error::{Context, Error, Result};

const OFFICIAL: &str = "mongo";
const LOCAL: &str = "mongo-txn-local";
const DOCKERFILE: &str = include_str!("../../../docker/Dockerfile");
const CONTEXT_SCRIPT: &str = include_str!("../../../docker/context.sh");
/// A firewall that drops packets would otherwise hold up the fallback for minutes.
const REGISTRY_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn obtain(docker: &Docker, requested: Option<String>) -> Result<GenericImage> {
    let version = requested.as_deref().unwrap_or(DEFAULT_VERSION).to_owned();
    if let Some(image) = existing(docker, OFFICIAL, &version).await {
        return Ok(image);
    }
    let source = Source::choose(requested).await;
    let tag = local_tag(&source.version);
    if let Some(image) = existing(docker, LOCAL, &tag).await {
        return Ok(image);
    }

    let lock_name = format!("image-{version}");
    let _lock = background::blocking(move || install::lock(&lock_name)).await?;
    for (name, tag) in [(OFFICIAL, &version), (LOCAL, &tag)] {
        if let Some(image) = existing(docker, name, tag).await {
            return Ok(image);
        }
    }
    let Err(not_pulled) = pull(docker, &version).await else {
        return Ok(GenericImage::new(OFFICIAL, &version));
    };
    if !cfg!(target_os = "linux") {
        return Err(Error::new(format!(
            "{not_pulled}. Set MONGO_TXN_BACKEND=process to run without containers"
        )));
    }
    report(&not_pulled.to_string());
    build(docker, source, &format!("{LOCAL}:{tag}")).await?;
    Ok(GenericImage::new(LOCAL, &tag))
}

async fn existing(docker: &Docker, name: &str, tag: &str) -> Option<GenericImage> {
    docker.inspect_image(&format!("{name}:{tag}")).await.ok()?;
    Some(GenericImage::new(name, tag))
}

/// Changes with the recipe, so that an image from another release of this crate is not reused.
fn local_tag(version: &str) -> String {
    let recipe = Sha256::digest([DOCKERFILE, CONTEXT_SCRIPT].concat());
    let recipe = u32::from_be_bytes([recipe[0], recipe[1], recipe[2], recipe[3]]);
    format!("{}-{recipe:08x}", version.replace('+', "-"))
}

async fn pull(docker: &Docker, version: &str) -> Result<()> {
    let action = format!("pull {OFFICIAL}:{version}");
    let options = CreateImageOptionsBuilder::new().from_image(OFFICIAL);
    let mut steps = docker.create_image(Some(options.tag(version).build()), None, None);
    let first = timeout(REGISTRY_TIMEOUT, steps.next()).await;
    first
        .or_could_not(&action)?
        .transpose()
        .or_could_not(&action)?;
    report(&format!("pulling {OFFICIAL}:{version}, once"));
    while let Some(step) = steps.try_next().await.or_could_not(&action)? {
        if let (Some(layer), Some("Pull complete")) = (step.id, step.status.as_deref()) {
            report(&format!("pulled layer {layer}"));
        }
    }
    Ok(())
}

async fn build(docker: &Docker, source: Source, image: &str) -> Result<()> {
    let bin_dir = source.bin_dir().await?;
    report(&format!(
        "building {image} from {}, once",
        bin_dir.display()
    ));
    let action = format!("build {image} (MONGO_TXN_BACKEND=process needs no image)");
    let context = background::blocking(move || build_context(&bin_dir)).await;
    let context = body_full(context.or_could_not(&action)?.into());
    let options = BuildImageOptionsBuilder::new().t(image).forcerm(true);
    let mut steps = docker.build_image(options.build(), None, Some(context));
    while steps.try_next().await.or_could_not(&action)?.is_some() {}
    Ok(())
}

fn build_context(bin_dir: &Path) -> Result<Vec<u8>> {
    let output = Command::new("/bin/sh")
        .args(["-c", CONTEXT_SCRIPT, "context.sh"])
        .arg(bin_dir)
        .arg(DOCKERFILE)
        .output()
        .or_could_not("run `sh`")?;
    if !output.status.success() {
        return Err(Error::new(String::from_utf8_lossy(&output.stderr)));
    }
    Ok(output.stdout)
}
