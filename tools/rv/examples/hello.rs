// SPDX-License-Identifier: GPL-2.0

//! Sends a greeting between two RoCE addresses of this host: `hello 192.0.2.1 192.0.2.101`.
//!
//! Between two hosts, the `Peer` and the `RemoteBuffer` would travel over a socket.

use rv::{Buffer, Config, Endpoint, Event, Port, Write};
use std::{error::Error, sync::Arc, time::Duration};

const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = arguments.as_slice() else {
        return Err("usage: hello ADDRESS ADDRESS".into());
    };
    let (from, to) = (Port::find(from.parse()?)?, Port::find(to.parse()?)?);
    println!("{}", greet(&from, &to)?);
    Ok(())
}

/// Gives the text that arrived.
pub fn greet(from: &Port, to: &Port) -> Result<String, Box<dyn Error>> {
    let config = Config::new(&std::process::id().to_be_bytes());
    let sender = Endpoint::open(from, &config)?;
    let receiver = Endpoint::open(to, &config)?;

    // Both ends create the connection before either starts it.
    let outbound = sender.create_connection(&to.as_peer())?;
    let inbound = receiver.create_connection(&from.as_peer())?;
    outbound.connect()?;
    inbound.connect()?;
    outbound.wait_connected(TIMEOUT)?;

    let buffer = Buffer::new(64)?;
    let exposed = receiver.expose(&buffer)?;
    let message = Arc::new(String::from("hello over RDMA"));
    let source = sender.register(&message)?;
    sender.post(&Write::new(&outbound, &source, exposed.remote()))?;

    match sender.wait_event(Some(TIMEOUT))? {
        Some(Event::Sent { status, .. }) if status.is_success() => {}
        other => return Err(format!("the write failed: {other:?}").into()),
    }
    let Some(Event::Received { len, .. }) = receiver.wait_event(Some(TIMEOUT))? else {
        return Err("nothing arrived".into());
    };
    let mut text = buffer.to_vec();
    text.truncate(len as usize);
    Ok(String::from_utf8(text)?)
}
