// SPDX-License-Identifier: GPL-2.0

//! `rvctl serve`.

use super::{
    control::{Control, Request},
    link::{Link, buffers},
    pattern::Pattern,
};
use crate::{cli, complain, module, print};
use anyhow::{Context, Result, ensure};
use rv::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

pub fn serve(options: &cli::Serve) -> Result<()> {
    module::open_any()?;
    let network = &options.network;
    // The second is for hosts without IPv6.
    let all: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = all.map(|any| SocketAddr::new(options.bind.unwrap_or(any), network.port));
    let listener = TcpListener::bind(&addresses[..])
        .with_context(|| format!("cannot listen on TCP port {}", network.port))?;
    print(&format!("listening on {}\n", listener.local_addr()?))?;
    loop {
        let (stream, caller) = listener.accept().context("cannot accept a caller")?;
        let caller = caller.ip().to_canonical();
        let outcome = Control::new(stream, network.timeout).and_then(|mut control| {
            answer(&mut control, network).inspect_err(|error| control.give_up(error))
        });
        match outcome.context(caller) {
            Ok(writes) => print(&format!("{caller}: answered {writes} writes\n"))?,
            Err(error) if options.once => return Err(error),
            Err(error) => complain(&error),
        }
        if options.once {
            return Ok(());
        }
    }
}

fn answer(control: &mut Control, network: &cli::NetworkOptions) -> Result<u64> {
    let request: Request = control.receive()?;
    request.check()?;
    let link = Link::open(control, network, request.key)?;
    let slots = buffers(request.depth, request.size)?;
    let (exposed, offer) = link.expose(&slots)?;
    let pattern = Pattern::new(request.seed, request.size, request.depth);
    let remote = link.accept(&request.offer, 1)?;
    control.send(&offer)?;
    control.receive::<()>()?;
    link.connect(control, &remote)?;

    let mut writes = 0;
    while let Some((tag, len)) = link.next_arrival(control)? {
        let slot = pattern.slot(tag);
        writes += 1;
        let intact = request.echo || pattern.is_in(&slots[slot], tag, len);
        ensure!(intact, "write {writes} arrived with the wrong data");
        link.post(&Write {
            range: 0..if request.echo { request.size } else { 1 },
            tag,
            ..Write::new(&remote.connection, &exposed[slot], remote.slots[0])
        })?;
    }
    control.receive::<()>()?;
    Ok(writes)
}
