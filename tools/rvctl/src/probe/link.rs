// SPDX-License-Identifier: GPL-2.0

//! One end of a measurement's job.

use super::control::{Control, Offer};
use crate::{cli::NetworkOptions, module, text};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rv::{Buffer, Config, Connection, Endpoint, Errno, Event, Exposed, Peer, Port};
use rv::{RemoteBuffer, Write};
use std::{
    thread,
    time::{Duration, Instant},
};

/// A wake-up costs more than a round trip on a fast link, so a wait starts with polling.
const SPIN: Duration = Duration::from_micros(200);
/// How often a wait looks at the TCP connection.
const CONTROL_POLL_PERIOD: Duration = Duration::from_millis(50);

pub struct Link {
    pub endpoint: Endpoint,
    timeout: Duration,
}

/// The other end.
pub struct Remote {
    pub connection: Connection,
    pub slots: Vec<RemoteBuffer>,
    uid: u32,
}

impl Link {
    pub fn open(control: &Control, network: &NetworkOptions, key: u64) -> Result<Self> {
        module::open_any()?;
        let config = Config {
            // The nodes' defaults may differ.
            lanes: 4,
            service_id: 0x1000_1255_0000_0001,
            ..Config::new(&key.to_be_bytes())
        };
        Ok(Self {
            endpoint: Endpoint::open(&choose_port(control, network)?, &config)?,
            timeout: network.timeout,
        })
    }

    /// Adds the likely cause to a failure to register `len` bytes.
    pub fn registered<T>(&self, len: usize, result: rv::Result<T>) -> Result<T> {
        result.map_err(
            |error| match (error.errno(), self.endpoint.max_registration()) {
                (Errno::EINVAL, Some(most)) => anyhow!(
                    "cannot register {len} bytes: the device takes less than {} at once",
                    text::bytes(most)
                ),
                (Errno::ENOMEM, _) => {
                    anyhow!("{error}; lower the size or depth, or raise `ulimit -l`")
                }
                _ => error.into(),
            },
        )
    }

    pub fn expose<'a>(&self, slots: &'a [Buffer]) -> Result<(Vec<Exposed<'a>>, Offer)> {
        let expose = |slot: &'a Buffer| self.registered(slot.len(), self.endpoint.expose(slot));
        let exposed = slots.iter().map(expose).collect::<Result<Vec<_>>>()?;
        let offer = Offer {
            uid: nix::unistd::getuid().as_raw(),
            port: self.endpoint.port().as_peer().to_bytes(),
            slots: exposed.iter().map(|it| it.remote().to_bytes()).collect(),
        };
        Ok((exposed, offer))
    }

    /// Creates this side of the connection to an end that should offer `slots` slots.
    pub fn accept(&self, offer: &Offer, slots: u32) -> Result<Remote> {
        let peer = Peer::from_bytes(offer.port).filter(|_| offer.slots.len() == slots as usize);
        let peer = peer.context("the other node's offer is malformed")?;
        ensure!(
            peer.gid != self.endpoint.port().gid,
            "both ends have the same address; choose another with --from"
        );
        let slots = offer.slots.iter().copied().map(RemoteBuffer::from_bytes);
        Ok(Remote {
            connection: self.endpoint.create_connection(&peer)?,
            slots: slots.collect(),
            uid: offer.uid,
        })
    }

    /// Waits for the connection, unless the other end gives up first.
    pub fn connect(&self, control: &mut Control, remote: &Remote) -> Result<()> {
        remote.connection.connect()?;
        let (ours, theirs) = (nix::unistd::getuid().as_raw(), remote.uid);
        let start = Instant::now();
        let connected = loop {
            match remote.connection.wait_connected(CONTROL_POLL_PERIOD) {
                Err(error) if error.errno() == Errno::ETIMEDOUT => {
                    if control.is_readable() {
                        control.receive::<()>()?;
                    } else if start.elapsed() < self.timeout {
                        continue;
                    }
                    break Err(error);
                }
                result => break result,
            }
        };
        connected.map_err(|error| match error.errno() {
            // In user namespaces, IDs that look different may be the same to the module.
            _ if ours != theirs => {
                anyhow!("{error}; both ends must be one user, not {ours} and {theirs}")
            }
            _ => anyhow!("{error}; TCP gets through, but RDMA does not"),
        })
    }

    pub fn post(&self, write: &Write<'_>) -> Result<()> {
        let start = Instant::now();
        loop {
            match self.endpoint.post(write) {
                Err(error) if error.is_retryable() && start.elapsed() < self.timeout => {
                    thread::sleep(SPIN);
                }
                result => return Ok(result.map(drop)?),
            }
        }
    }

    /// The tag and length of the next write to arrive, or `None` if `control` has news first.
    pub fn next_arrival(&self, control: &Control) -> Result<Option<(u32, u32)>> {
        let start = Instant::now();
        loop {
            let event = match self.endpoint.try_event() {
                None if start.elapsed() < SPIN => continue,
                None => self.endpoint.wait_event(Some(CONTROL_POLL_PERIOD))?,
                event => event,
            };
            match event {
                Some(Event::Received { tag, len, .. }) => return Ok(Some((tag, len))),
                Some(Event::Sent { status, .. }) if status.is_success() => {}
                _ if control.is_readable() => return Ok(None),
                Some(Event::Sent { status, .. }) => bail!("a write failed: {status}"),
                None => ensure!(
                    start.elapsed() < self.timeout,
                    "nothing has arrived for {:?}; check the link, and that its MTU fits both ends",
                    self.timeout
                ),
            }
        }
    }
}

pub fn buffers(count: u32, size: usize) -> rv::Result<Vec<Buffer>> {
    (0..count).map(|_| Buffer::new(size)).collect()
}

/// InfiniBand's GIDs have nothing to do with IP addresses, so there the first port is the default.
fn choose_port(control: &Control, network: &NetworkOptions) -> Result<Port> {
    let address = network.from.map_or_else(|| control.local_address(), Ok)?;
    let ports = Port::all().context("cannot list the RDMA ports")?;
    let named = ports
        .iter()
        .find(|port| port.gid.to_canonical() == address.to_canonical());
    let infiniband = ports.iter().find(|port| port.lid.is_some());
    let port = named.or(infiniband.filter(|_| network.from.is_none()));
    port.cloned().with_context(|| {
        format!("no RDMA device has the address {address}; choose one with --from")
    })
}
