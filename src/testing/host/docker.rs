//! Servers in containers.
//!
//! Members must know each other by the addresses that clients use. So they share one network
//! namespace, in which each is `127.0.0.1:PORT` just as it is on the host. A partitionable cluster
//! instead has two networks: clients come in by the default bridge, and members talk over a private
//! one from which each can be unplugged.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use testcontainers::bollard::Docker;
use testcontainers::bollard::errors::Error as DockerError;
use testcontainers::bollard::models::{HostConfig, PortBinding};
use testcontainers::bollard::query_parameters::LogsOptionsBuilder;
use testcontainers::core::Host;
use testcontainers::core::client::docker_client_instance;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerAsync, ContainerRequest, CopyTargetOptions, GenericImage, ImageExt};
use tokio::time::timeout;

use super::image;
use super::network::Network;
use super::watchdog::Watchdog;
use crate::testing::error::{Context, Error, Result};
use crate::testing::layout::{Layout, Node};
use crate::testing::{background, env};

pub(super) const LABEL: &str = "mongo-txn.cluster";
/// A volume in both images, so that data stays off the storage driver.
const DATA_DIR: &str = "/data/db";
const KEY_FILE: &str = "/mongo.key";
const ENGINE_TIMEOUT: Duration = Duration::from_secs(30);

/// Connects to the engine, if there is one that this back end can use.
pub(super) async fn engine() -> Result<Docker> {
    let action = "use Docker (start its engine, or set MONGO_TXN_BACKEND=process)";
    env::find_on_path("docker")
        .ok_or("the clean-up needs the `docker` command, which is not on PATH")
        .or_could_not(action)?;
    let docker = docker_client_instance().await.or_could_not(action)?;
    let answer = timeout(ENGINE_TIMEOUT, docker.ping()).await;
    answer.or_could_not(action)?.or_could_not(action)?;
    Ok(docker)
}

/// Containers by name. A name outlives its container, so that a restart that is still under way
/// during the clean-up cannot create a new one.
type Started = HashMap<String, Option<ContainerAsync<GenericImage>>>;

pub(crate) struct Containers {
    docker: Docker,
    image: GenericImage,
    cluster_id: String,
    /// Only in a partitionable cluster.
    network: Option<Network>,
    started: Mutex<Started>,
    watchdog: Watchdog,
}

impl Containers {
    pub async fn prepare(version: Option<String>, layout: &Layout) -> Result<Self> {
        let docker = engine().await?;
        let mut host = Self {
            image: image::obtain(&docker, version).await?,
            docker,
            cluster_id: layout.id.clone(),
            network: None,
            started: Mutex::default(),
            watchdog: Watchdog::for_containers(&format!("{LABEL}={}", layout.id))?,
        };
        if layout.spec.partitionable {
            host.network = Some(Network::create(&host.docker, &layout.id).await?);
        } else if layout.nodes.len() > 1 {
            // The namespace needs an owner that is never killed.
            let holder = host.publishing("sleep", &layout.nodes);
            host.start(host.holder_name(), holder.with_cmd(["infinity"]))
                .await?;
        }
        Ok(host)
    }

    pub async fn launch(&self, layout: &Layout, node: usize) -> Result<()> {
        let name = self.name(node);
        if self.started().contains_key(&name) {
            let started = self.docker.start_container(&name, None).await;
            return started.or_could_not(format!("start {name} again"));
        }
        let server = &layout.nodes[node];
        let mut request = if layout.spec.partitionable || layout.nodes.len() == 1 {
            self.publishing(server.program(), &layout.nodes[node..=node])
        } else {
            let image = self.image.clone().with_entrypoint(server.program());
            let mode = format!("container:{}", self.holder_name());
            image.with_host_config_modifier(move |config| {
                config.network_mode = Some(mode.clone());
                config.publish_all_ports = Some(false);
            })
        };
        if let Some(network) = &self.network {
            // Not left to Docker's DNS, where an unplugged member's name stalls every look-up.
            for (index, member) in layout.nodes.iter().enumerate() {
                let address = match index == node {
                    // A member must recognise itself even while it is unplugged.
                    true => Ipv4Addr::LOCALHOST,
                    false => network.address(index),
                };
                request = request.with_host(&member.name, Host::Addr(address.into()));
            }
        }
        if let Some(key) = &layout.secret {
            let target = CopyTargetOptions::new(KEY_FILE).with_mode(0o600);
            request = request.with_copy_to(target, key.clone().into_bytes());
        }
        let args = layout.args(node, "0.0.0.0", DATA_DIR, KEY_FILE);
        self.start(name, request.with_cmd(args)).await?;
        if layout.spec.partitionable {
            self.set_isolated(node, false).await?;
        }
        Ok(())
    }

    pub async fn kill(&self, node: usize) -> Result<()> {
        match self.docker.kill_container(&self.name(node), None).await {
            Err(error) if self.is_running(node).await => {
                Err(error).or_could_not(format!("kill node {node}"))
            }
            _ => Ok(()),
        }
    }

    pub async fn set_paused(&self, node: usize, paused: bool) -> Result<()> {
        let name = self.name(node);
        let changed = match paused {
            true => self.docker.pause_container(&name).await,
            false => self.docker.unpause_container(&name).await,
        };
        changed.or_could_not(format!("pause or resume node {node}"))
    }

    pub async fn set_isolated(&self, node: usize, isolated: bool) -> Result<()> {
        let network = self.network.as_ref().ok_or_else(|| {
            Error::new("this cluster's nodes share a network: build it with `partitionable()`")
        })?;
        match isolated {
            true => network.unplug(self.name(node)).await,
            false => network.plug(self.name(node), node).await,
        }
    }

    /// An engine that is too busy to say is no sign of an exit.
    pub async fn is_running(&self, node: usize) -> bool {
        match self.docker.inspect_container(&self.name(node), None).await {
            Ok(container) => container.state.and_then(|state| state.running) == Some(true),
            Err(DockerError::DockerResponseServerError { status_code, .. }) => status_code != 404,
            Err(_) => true,
        }
    }

    pub async fn log(&self, node: usize) -> Vec<u8> {
        let options = LogsOptionsBuilder::new().stdout(true).stderr(true);
        let options = options.tail("500").build();
        let mut chunks = self.docker.logs(&self.name(node), Some(options));
        let mut log = Vec::new();
        while let Some(Ok(chunk)) = chunks.next().await {
            log.extend(chunk.into_bytes());
        }
        log
    }

    /// Goes by the label, which also covers a container that was created but failed to start.
    pub fn remove(&self) {
        self.watchdog.remove_now();
        for container in self.started().values_mut().filter_map(Option::take) {
            // It is gone already, but its handle can only be dropped on a runtime.
            background::spawn(container.rm());
        }
    }

    /// A container with its own network namespace, which publishes the ports of `nodes`.
    fn publishing(&self, program: &str, nodes: &[Node]) -> ContainerRequest<GenericImage> {
        let ports: Vec<_> = nodes.iter().map(|node| node.port).collect();
        let image = self.image.clone().with_entrypoint(program);
        let expose = |image: GenericImage, &port: &u16| image.with_exposed_port(port.into());
        let image = ports.iter().fold(image, expose);
        let partitionable = self.network.is_some();
        image.with_host_config_modifier(move |config| {
            publish_on_loopback(config, &ports);
            if partitionable {
                // A connection begun while unplugged leaves by the wrong network and can never
                // succeed. The server would wait 20 s for it, even after the partition has healed.
                config.sysctls = Some([("net.ipv4.tcp_syn_retries".into(), "1".into())].into());
            }
        })
    }

    async fn start(&self, name: String, request: ContainerRequest<GenericImage>) -> Result<()> {
        let request = request.with_container_name(&name);
        let container = request.with_label(LABEL, &self.cluster_id).start().await;
        let container = container.or_could_not(format!("start the container {name}"))?;
        self.started().insert(name, Some(container));
        Ok(())
    }

    fn name(&self, node: usize) -> String {
        format!("{}-node{node}", self.cluster_id)
    }

    fn holder_name(&self) -> String {
        format!("{}-network", self.cluster_id)
    }

    fn started(&self) -> MutexGuard<'_, Started> {
        self.started.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `testcontainers` alone would publish on every interface.
fn publish_on_loopback(config: &mut HostConfig, ports: &[u16]) {
    let binding = |port: &u16| {
        let binding = PortBinding {
            host_ip: Some(Ipv4Addr::LOCALHOST.to_string()),
            host_port: Some(port.to_string()),
        };
        (format!("{port}/tcp"), Some(vec![binding]))
    };
    config.publish_all_ports = Some(false);
    config.port_bindings = Some(ports.iter().map(binding).collect());
}
