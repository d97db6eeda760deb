//! The private network over which the members of a partitionable set talk.

use std::net::Ipv4Addr;

use testcontainers::bollard::Docker;
use testcontainers::bollard::errors::Error as DockerError;
use testcontainers::bollard::models::{
    EndpointIpamConfig, EndpointSettings, Ipam, IpamConfig, NetworkConnectRequest,
    NetworkCreateRequest, NetworkDisconnectRequest,
};

use super::docker::LABEL;
use crate::testing::error::{Context, Error, Result};

const SUBNET_RETRIES: usize = 5;
/// Past the subnet's own address and its gateway.
const FIRST_MEMBER: u32 = 2;

pub(super) struct Network {
    docker: Docker,
    name: String,
    base: Ipv4Addr,
}

impl Network {
    pub async fn create(docker: &Docker, cluster_id: &str) -> Result<Self> {
        let mut network = Self {
            docker: docker.clone(),
            name: cluster_id.to_owned(),
            base: Ipv4Addr::UNSPECIFIED,
        };
        // Docker allows fixed addresses only in a subnet that was asked for by name. Another
        // network may take the free one first.
        let mut retries = 0;
        loop {
            let (base, subnet) = network.free_subnet().await?;
            network.base = base;
            match network.create_in(Some(subnet)).await {
                Ok(()) => return Ok(network),
                Err(_) if retries < SUBNET_RETRIES => retries += 1,
                Err(error) => return Err(error).or_could_not("create a Docker network"),
            }
        }
    }

    /// Fixed, so that connections survive a short partition as they would on a real network.
    pub fn address(&self, node: usize) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.base.to_bits() + FIRST_MEMBER + node as u32)
    }

    pub async fn plug(&self, container: String, node: usize) -> Result<()> {
        let ipam_config = Some(EndpointIpamConfig {
            ipv4_address: Some(self.address(node).to_string()),
            ..Default::default()
        });
        let request = NetworkConnectRequest {
            container,
            endpoint_config: Some(EndpointSettings {
                ipam_config,
                ..Default::default()
            }),
        };
        let plugged = self.docker.connect_network(&self.name, request).await;
        plugged.or_could_not(format!("connect node {node} to the other members"))
    }

    pub async fn unplug(&self, container: String) -> Result<()> {
        let action = format!("disconnect {container} from the other members");
        let force = Some(true);
        let request = NetworkDisconnectRequest { container, force };
        let unplugged = self.docker.disconnect_network(&self.name, request).await;
        unplugged.or_could_not(action)
    }

    /// Has the engine pick a subnet, and gives it back.
    async fn free_subnet(&self) -> Result<(Ipv4Addr, String)> {
        let probe = async {
            self.create_in(None).await?;
            let network = self.docker.inspect_network(&self.name, None).await?;
            self.docker.remove_network(&self.name).await?;
            Ok::<_, DockerError>(network.ipam.and_then(|ipam| ipam.config))
        };
        let ranges = probe.await.or_could_not("create a Docker network")?;
        let mut subnets = ranges.into_iter().flatten().flat_map(|range| range.subnet);
        subnets
            .find_map(|subnet| Some((subnet.split_once('/')?.0.parse().ok()?, subnet)))
            .ok_or_else(|| Error::new("a partitionable cluster needs IPv4 on Docker's networks"))
    }

    async fn create_in(&self, subnet: Option<String>) -> Result<(), DockerError> {
        let ipam = subnet.map(|subnet| Ipam {
            config: Some(vec![IpamConfig {
                subnet: Some(subnet),
                ..Default::default()
            }]),
            ..Default::default()
        });
        let request = NetworkCreateRequest {
            name: self.name.clone(),
            internal: Some(true),
            labels: Some([(LABEL.to_owned(), self.name.clone())].into()),
            ipam,
            ..Default::default()
        };
        self.docker.create_network(request).await.map(drop)
    }
}
