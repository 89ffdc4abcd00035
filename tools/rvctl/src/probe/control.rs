// SPDX-License-Identifier: GPL-2.0

//! The TCP connection on which two nodes agree on a measurement, in lines of JSON.

use super::{MAX_DEPTH, MAX_SIZE};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rv::{Peer, RemoteBuffer};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{IpAddr, TcpStream},
    os::fd::AsFd,
    time::Duration,
};

pub const VERSION: u32 = 1;
const LONGEST_LINE: u64 = 16 << 10;

/// The caller's first message. The server answers with its own [`Offer`], and the caller, once it
/// has created its side of the connection, with `()`. Another `()` ends the measurement.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub key: u64,
    /// Of the data.
    pub seed: u64,
    pub size: usize,
    pub depth: u32,
    pub echo: bool,
    pub offer: Offer,
}

/// How to reach one end.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub uid: u32,
    pub port: [u8; Peer::ENCODED_LEN],
    pub slots: Vec<[u8; RemoteBuffer::ENCODED_LEN]>,
}

impl Request {
    pub fn check(&self) -> Result<()> {
        ensure!(self.version == VERSION, "the two versions of rvctl differ");
        let fits = (1..=MAX_SIZE).contains(&self.size) && (1..=MAX_DEPTH).contains(&self.depth);
        ensure!(fits, "the size or the depth is out of range");
        Ok(())
    }
}

pub struct Control(BufReader<TcpStream>);

impl Control {
    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn local_address(&self) -> Result<IpAddr> {
        Ok(self.0.get_ref().local_addr()?.ip().to_canonical())
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_outcome(Ok(message))
    }

    /// Tells the other end why this one gives up, if it is still there.
    pub fn give_up(&mut self, error: &anyhow::Error) {
        let _ = self.send_outcome::<()>(Err(format!("{error:#}")));
    }

    fn send_outcome<T: Serialize>(&mut self, outcome: Result<T, String>) -> Result<()> {
        let line = serde_json::to_string(&outcome)? + "\n";
        let sent = self.0.get_mut().write_all(line.as_bytes());
        sent.context("cannot reach the other node")
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        match (&mut self.0)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
        {
            Ok(0) => bail!("the other node has hung up"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the other node does not answer over TCP")
            }
            read => read.context("cannot hear the other node")?,
        };
        let outcome: Result<T, String> = serde_json::from_slice(&line)
            .map_err(|_| anyhow!("the other end is not rvctl, or is another version"))?;
        outcome.map_err(|reason| anyhow!("the other node says: {reason}"))
    }

    /// Whether [`Self::receive`] has a message, or the end of the connection, to report.
    pub fn is_readable(&self) -> bool {
        let mut socket = [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)];
        !self.0.buffer().is_empty() || poll(&mut socket, PollTimeout::ZERO).is_ok_and(|n| n > 0)
    }
}
