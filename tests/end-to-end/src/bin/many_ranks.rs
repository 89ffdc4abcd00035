// SPDX-License-Identifier: GPL-2.0

//! `rv-many-ranks RANKS FROM TO`: a job of many processes on one local address, which write to a single
//! rank on another until the first process is killed. It prints "ready" once all are attached, and
//! one lane has been broken and has recovered. The first rank has broken it with a write from GPU
//! memory, which is a udmabuf. It has also been refused a registration.

use nix::{
    sys::{prctl, signal::Signal},
    unistd::{ForkResult, fork},
};
use rv::{Buffer, Config, Connection, Endpoint, Event, GpuMemory, Port, RemoteBuffer, Write};
use rv_fixture::Udmabuf;
use std::{error::Error, thread::sleep, time::Duration};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(90);
const GPU_CACHE_MIB: u32 = 64;
const SIZE: usize = 16 << 10;
/// The others write once and then idle, which spares an emulated CPU.
const BUSY_RANKS: u32 = 12;

fn main() -> Result<()> {
    // The program's own name need not be UTF-8.
    let arguments = std::env::args_os().skip(1);
    let arguments: Vec<_> = arguments
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let [ranks, from, to] = arguments.as_slice() else {
        return Err("usage: rv-many-ranks RANKS FROM TO".into());
    };
    let (from, to) = (Port::find(from.parse()?)?, Port::find(to.parse()?)?);
    let config = Config::new(&std::process::id().to_be_bytes());
    let (receiver, inbound) = join(&to, &from, &config)?;
    let first = Endpoint::open_with_gpu(&from, &config, GPU_CACHE_MIB)?;
    let outbound = first.create_connection(&to.as_peer())?;
    inbound.connect()?;
    outbound.connect()?;
    outbound.wait_connected(TIMEOUT)?;
    let target = Buffer::new(SIZE)?;
    let exposed = receiver.expose(&target)?;
    break_a_lane(&first, &outbound, exposed.remote())?;

    if first.register(&Buffer::new(4_000_000)?).is_ok() {
        return Err("a registration above the limit was not refused".into());
    }

    let mut awaited = 0;
    for _ in 1..ranks.parse()? {
        // SAFETY: There is only one thread.
        if let ForkResult::Child = unsafe { fork() }? {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            return send(&from, &to, &config, exposed.remote());
        }
        awaited += 1;
    }
    while awaited > 0 {
        if let Some(Event::Received { tag: 0, .. }) = receiver.wait_event(None)? {
            awaited -= 1;
        }
    }
    println!("ready");
    loop {
        receiver.wait_event(None)?;
    }
}

fn join(port: &Port, peer: &Port, config: &Config) -> Result<(Endpoint, Connection)> {
    let endpoint = Endpoint::open(port, config)?;
    let connection = endpoint.create_connection(&peer.as_peer())?;
    Ok((endpoint, connection))
}

fn break_a_lane(rank: &Endpoint, connection: &Connection, mut target: RemoteBuffer) -> Result<()> {
    let memory = GpuMemory::new(Udmabuf::new(8)?.fd)?;
    let source = rank.register_gpu(&memory, 0..8)?;
    target.key ^= 0x80;
    let posted = rank.post(&Write::new(connection, &source, target))?;
    rank.wait_event(Some(TIMEOUT))?;
    while !connection.has_recovered(posted)? {
        sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// The first write has the tag 0.
fn send(from: &Port, to: &Port, config: &Config, target: RemoteBuffer) -> Result<()> {
    let (rank, connection) = join(from, to, config)?;
    connection.connect()?;
    let buffer = Buffer::new(SIZE)?;
    let mut tag = 0;
    loop {
        rank.post(&Write {
            range: 0..SIZE / rank.rank() as usize,
            tag,
            ..Write::new(&connection, &rank.register(&buffer)?, target)
        })?;
        rank.wait_event(None)?;
        tag = 1;
        sleep(match rank.rank() {
            ..=BUSY_RANKS => Duration::from_millis(200),
            _ => Duration::MAX,
        });
    }
}
