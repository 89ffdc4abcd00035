// SPDX-License-Identifier: GPL-2.0

//! `rvctl ping` and `rvctl bw`.

use super::{
    control::{Control, Request, VERSION},
    link::{Link, Remote, buffers},
    pattern::Pattern,
};
use crate::{
    cli,
    model::address,
    module,
    text::{bit_rate, bytes, microseconds, printable},
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use rv::{Buffer, Registration, Write};
use serde::Serialize;
use std::{
    fmt,
    io::ErrorKind,
    net::{TcpStream, ToSocketAddrs},
    time::Instant,
};

/// A result, and the way that it was measured.
#[derive(Serialize)]
pub struct Report<T> {
    device: String,
    port: u8,
    gid_index: u8,
    address: String,
    peer: String,
    mtu: u32,
    size: usize,
    #[serde(flatten)]
    result: T,
}

#[derive(Serialize)]
pub struct Latency {
    round_trips: usize,
    min_microseconds: f64,
    median_microseconds: f64,
    p99_microseconds: f64,
    max_microseconds: f64,
}

#[derive(Serialize)]
pub struct Throughput {
    depth: u32,
    writes: u64,
    bytes: u64,
    seconds: f64,
    bytes_per_second: f64,
}

pub fn ping(options: &cli::Ping) -> Result<Report<Latency>> {
    call(&options.target, options.size, 1, true, |session| {
        let mut times = Vec::new();
        for serial in 0..options.count.into() {
            let start = Instant::now();
            let sent = session.send(serial)?;
            let (tag, len) = session.answer()?;
            times.push(start.elapsed().as_nanos() as f64 / 1e3);
            let intact = tag == sent && session.pattern.is_in(session.receive_buffer, tag, len);
            ensure!(intact, "ping {} came back with the wrong data", serial + 1);
        }
        times.sort_by(f64::total_cmp);
        let percentile = |share: usize| times[(times.len() * share).div_ceil(100).max(1) - 1];
        Ok(Latency {
            round_trips: times.len(),
            min_microseconds: percentile(0),
            median_microseconds: percentile(50),
            p99_microseconds: percentile(99),
            max_microseconds: percentile(100),
        })
    })
}

pub fn bandwidth(options: &cli::Bandwidth) -> Result<Report<Throughput>> {
    let (size, depth) = (options.size, options.depth);
    call(&options.target, size, depth, false, |session| {
        let mut busy = vec![false; depth as usize];
        let mut writes = 0;
        let start = Instant::now();
        loop {
            let sending = writes == 0 || start.elapsed() < options.time;
            let next = session.pattern.slot(session.pattern.tag(writes));
            if sending && !busy[next] {
                session.send(writes)?;
                busy[next] = true;
                writes += 1;
            } else if busy.contains(&true) {
                let (tag, _) = session.answer()?;
                busy[session.pattern.slot(tag)] = false;
            } else {
                break;
            }
        }
        let (bytes, seconds) = (writes * size as u64, start.elapsed().as_secs_f64());
        Ok(Throughput {
            depth,
            writes,
            bytes,
            seconds,
            bytes_per_second: bytes as f64 / seconds,
        })
    })
}

/// A connection to a server that is ready for writes.
struct Session<'a> {
    control: &'a mut Control,
    link: &'a Link,
    remote: &'a Remote,
    pattern: &'a Pattern,
    source: &'a Registration<'a>,
    receive_buffer: &'a Buffer,
}

impl Session<'_> {
    /// Gives the write's tag.
    fn send(&self, serial: u64) -> Result<u32> {
        let tag = self.pattern.tag(serial);
        let slot = self.remote.slots[self.pattern.slot(tag)];
        self.link.post(&Write {
            range: self.pattern.window(tag),
            tag,
            ..Write::new(&self.remote.connection, self.source, slot)
        })?;
        Ok(tag)
    }

    fn answer(&mut self) -> Result<(u32, u32)> {
        if let Some(arrival) = self.link.next_arrival(self.control)? {
            return Ok(arrival);
        }
        self.control.receive::<()>()?;
        bail!("the other node has stopped answering")
    }
}

fn call<T>(
    target: &cli::Target,
    size: usize,
    depth: u32,
    echo: bool,
    measure: impl FnOnce(&mut Session<'_>) -> Result<T>,
) -> Result<Report<T>> {
    module::open_any()?;
    let mut control = Control::new(connect_control(target)?, target.network.timeout)?;
    let (key, seed) = (fastrand::u64(..), fastrand::u64(..));
    let run = |control: &mut Control| {
        let link = Link::open(control, &target.network, key)?;
        let receive_buffer = buffers(1, if echo { size } else { 1 })?;
        let (_exposed, offer) = link.expose(&receive_buffer)?;
        let pattern = Pattern::new(seed, size, depth);
        let source = link.registered(size, link.endpoint.register(&pattern.bytes))?;
        control.send(&Request {
            version: VERSION,
            key,
            seed,
            size,
            depth,
            echo,
            offer,
        })?;
        let remote = link.accept(&control.receive()?, depth)?;
        control.send(&())?;
        link.connect(control, &remote)?;
        let result = measure(&mut Session {
            control,
            link: &link,
            remote: &remote,
            pattern: &pattern,
            source: &source,
            receive_buffer: &receive_buffer[0],
        })?;
        control.send(&())?;
        // The server hangs up once its last write is acknowledged, which needs this end.
        let _ = control.receive::<()>();
        let (port, peer) = (link.endpoint.port(), remote.connection.peer());
        Ok(Report {
            device: printable(port.device.as_bytes()),
            port: port.number,
            gid_index: port.gid_index,
            address: address(port.gid),
            peer: address(peer.gid),
            mtu: port.mtu.min(peer.mtu).bytes(),
            size,
            result,
        })
    };
    run(&mut control).inspect_err(|error| control.give_up(error))
}

fn connect_control(cli::Target { address, network }: &cli::Target) -> Result<TcpStream> {
    let candidates = (address.as_str(), network.port).to_socket_addrs();
    let mut failure = anyhow!("{address} has no address");
    for candidate in candidates.with_context(|| format!("cannot look up {address}"))? {
        failure = match TcpStream::connect_timeout(&candidate, network.timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                anyhow!("nothing listens on {candidate}; run `rvctl serve` there")
            }
            Err(error) => anyhow!("cannot reach {candidate}: {error}"),
        };
    }
    Err(failure)
}

impl<T: fmt::Display> fmt::Display for Report<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} to {} on {}/{}, GID index {}, MTU {}, {}-byte writes",
            self.address, self.peer, self.device, self.port, self.gid_index, self.mtu, self.size
        )?;
        writeln!(f, "{}; all data was correct", self.result)
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} round trips: min {}, median {}, 99% {}, max {}",
            self.round_trips,
            microseconds(self.min_microseconds),
            microseconds(self.median_microseconds),
            microseconds(self.p99_microseconds),
            microseconds(self.max_microseconds),
        )
    }
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (total, rate) = (bytes(self.bytes), bit_rate(self.bytes_per_second));
        write!(f, "{total} in {:.2} s: {rate}", self.seconds)
    }
}
