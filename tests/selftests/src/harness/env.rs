// SPDX-License-Identifier: GPL-2.0

//! What a test is told about where and how it runs.

use super::{Group, Options, skip};
use crate::fixture::{Channel, PATIENCE, filter::Filter};
use fastrand::Rng;
use rv::{Config, Peer, Port, raw};
use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

/// The surroundings of one test.
pub struct Env {
    /// Two addresses of this host. `ports[0]` is the lower, and so the server between them.
    pub ports: [Port; 2],
    name: String,
    seed: u64,
    soak: Option<Duration>,
    jobs: AtomicU32,
    remote: Option<Remote>,
}

/// The other host, which is running the same test.
pub struct Remote {
    /// The port here that faces it.
    pub port: Port,
    /// Its own such port.
    pub peer: Peer,
    /// TCP to its test process. This crosses the link under test, and waits out an outage.
    pub channel: Channel,
}

impl Remote {
    /// Whether this host is the server between the two.
    pub fn is_server(&self) -> bool {
        self.port.gid < self.peer.gid
    }
}

impl Env {
    /// Small settings, without heartbeats, for a new job. Both hosts get the same series of keys.
    pub fn new_job(&self) -> Config {
        let number = self.jobs.fetch_add(1, Ordering::Relaxed);
        let key = [self.hash().to_le_bytes(), u64::from(number).to_le_bytes()].concat();
        Config {
            lanes: 2,
            queue_depth: 64,
            ring_slots: 128,
            reconnect_timeout: PATIENCE,
            heartbeat: Duration::ZERO,
            ..Config::new(&key)
        }
    }

    /// A generator that `--seed` and the test's name decide. Each call starts the same series.
    pub fn rng(&self) -> Rng {
        Rng::with_seed(self.hash())
    }

    /// Counts `usual` rounds, or under `--soak` as many as fit.
    pub fn rounds(&self, usual: u64) -> impl Iterator<Item = u64> {
        let (start, soak) = (Instant::now(), self.soak);
        (0..).take_while(move |&round| soak.map_or(round < usual, |soak| start.elapsed() < soak))
    }

    /// The other host of a [`Group::TwoNode`] test.
    pub fn remote(&self) -> &Remote {
        self.remote.as_ref().expect("not a two-node test")
    }

    /// Skips the test unless the module has these `RV_CAP_*` bits.
    pub fn require(&self, capabilities: impl Into<u64>) {
        let module = raw::File::open().unwrap().negotiate().unwrap();
        let missing = capabilities.into() & !module.capability;
        if missing != 0 {
            skip(&format!("the module lacks capability {missing:#x}"));
        }
    }

    fn hash(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.seed, &self.name).hash(&mut hasher);
        hasher.finish()
    }
}

/// What all tests of a run share.
pub(super) struct Site<'a> {
    pub seed: u64,
    pub is_infiniband: bool,
    options: &'a Options,
    addresses: [IpAddr; 2],
    meeting: Option<Meeting>,
}

impl<'a> Site<'a> {
    pub fn new(options: &'a Options, two_nodes: bool) -> Result<Self, String> {
        let guest = |host| IpAddr::from([192, 0, 2, host]);
        let addresses = match options.addresses[..] {
            [first, second] => [first, second],
            _ => [guest(options.node), guest(100 + options.node)],
        };
        let mut site = Self {
            seed: options.seed.unwrap_or_else(|| fastrand::u32(..).into()),
            is_infiniband: false,
            options,
            addresses,
            meeting: None,
        };
        raw::File::open().map_err(|errno| format!("cannot open /dev/rv: {errno}"))?;
        let [facing, _] = site.ports()?;
        site.is_infiniband = facing.lid.is_some();
        if two_nodes {
            Filter::prepare(&facing);
            let other_guest = guest(if options.node == 1 { 2 } else { 1 });
            let peer = options.peer.unwrap_or(other_guest);
            let meeting = Meeting::new(addresses[0], peer, options.control_port);
            let meeting = meeting.map_err(|error| format!("cannot listen: {error}"))?;
            let theirs = meeting.meet()?.swap(site.seed);
            if matches!(meeting, Meeting::Call(_)) {
                site.seed = theirs;
            }
            site.meeting = Some(meeting);
        }
        Ok(site)
    }

    /// Looks the ports up afresh, since a disruptive test may have moved their GIDs.
    pub fn env_for(&self, name: &str, group: Group) -> Result<Env, String> {
        let mut ports = self.ports()?;
        let facing = ports[0].clone();
        ports.sort_by_key(|port| (port.lid, port.gid));
        let mut env = Env {
            ports,
            name: name.to_owned(),
            seed: self.seed,
            soak: self.options.soak.map(Duration::from_secs),
            jobs: AtomicU32::new(0),
            remote: None,
        };
        if let (Group::TwoNode, Some(meeting)) = (group, &self.meeting) {
            let channel = meeting.meet()?;
            if channel.swap(env.hash()) != env.hash() {
                return Err(format!("the other host is not running {name}"));
            }
            env.remote = Some(Remote {
                peer: channel.swap(facing.as_peer()),
                port: facing,
                channel,
            });
        }
        Ok(env)
    }

    fn ports(&self) -> Result<[Port; 2], String> {
        let device = self.options.device.as_ref();
        let mut ports = Port::all().map_err(|error| format!("cannot list RDMA ports: {error}"))?;
        ports.retain(|port| device.is_none_or(|name| *name == port.device));
        let [first, second] = self.addresses.map(|address| {
            let fits = |port: &&Port| port.gid.to_canonical() == address.to_canonical();
            let found = ports.iter().find(fits).cloned();
            found.ok_or_else(|| format!("no RDMA port has the address {address}; see --help"))
        });
        if first.is_err() && self.options.addresses.is_empty() {
            // A port that has yet to hear from a subnet manager has LID 0.
            ports.retain(|port| port.lid.is_some_and(|lid| lid != 0) && port.gid_index == 0);
            if let Some(infiniband) = ports.first_chunk() {
                return Ok(infiniband.clone());
            }
        }
        Ok([first?, second?])
    }
}

/// How two hosts find each other before each test. The lower address listens.
enum Meeting {
    Listen(TcpListener),
    Call(SocketAddr),
}

impl Meeting {
    /// Long enough for the other host to finish any tests that it runs alone.
    const TIMEOUT: Duration = Duration::from_secs(900);

    fn new(local: IpAddr, peer: IpAddr, port: u16) -> io::Result<Self> {
        if local > peer {
            return Ok(Self::Call((peer, port).into()));
        }
        let listener = TcpListener::bind((local, port))?;
        listener.set_nonblocking(true)?;
        Ok(Self::Listen(listener))
    }

    fn meet(&self) -> Result<Channel, String> {
        let start = Instant::now();
        loop {
            let stream = match self {
                Self::Listen(listener) => listener.accept().map(|(stream, _)| stream),
                Self::Call(address) => TcpStream::connect(address),
            };
            match stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => return Ok(Channel::new(stream)),
                Err(error) if start.elapsed() > Self::TIMEOUT => {
                    return Err(format!("cannot reach the other host: {error}"));
                }
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    }
}
