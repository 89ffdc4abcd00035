// SPDX-License-Identifier: GPL-2.0

//! The feature block, with each end's `negotiate` parameter on and off.

use super::prelude::*;
use crate::fixture::filter::Filter;
use crate::fixture::system::KernelLog;

pub const TESTS: &[Test] = tests![
    other_num_conn_is_refused.group(Group::Disruptive),
    other_index_bits_is_refused.group(Group::Disruptive),
    nothing_is_compared_without_the_block.group(Group::Disruptive),
    both_offer.group(Group::TwoNode),
    only_the_server_offers.group(Group::TwoNode),
    only_the_client_offers.group(Group::TwoNode),
    neither_offers.group(Group::TwoNode),
];

/// Starts connecting a server with the usual settings to a client with others.
fn start_unlike(env: &Env, change: fn(&mut Config)) -> Pair {
    let config = env.new_job();
    let pair = Pair::create_unlike(&env.ports, [&config, &changed(config.clone(), change)]);
    pair.server.start();
    pair.client.start();
    pair
}

#[track_caller]
fn assert_refused(env: &Env, change: fn(&mut Config), complaint: &str) {
    // Loading the module resets its limit on log lines.
    let _module = Reloaded::with("");
    let mut log = KernelLog::follow();
    let Pair { server, client } = &start_unlike(env, change);
    client.wait_failed();
    server.wait_failed();
    assert_fields!(server.conn_stats(), rep_sent: 0);
    let peer = client.port.ip().unwrap().to_string();
    let lines = log.lines();
    let names_both = |line: &String| line.contains(&peer) && line.contains(complaint);
    assert!(lines.iter().any(names_both), "{lines:#?}");
}

fn other_num_conn_is_refused(env: &Env) {
    assert_refused(
        env,
        |job| job.lanes = 1,
        "num_conn is 2 here and 1 at the peer",
    );
}

fn other_index_bits_is_refused(env: &Env) {
    assert_refused(
        env,
        |job| job.index_bits = 4,
        "index_bits is 9 here and 4 at the peer",
    );
}

fn nothing_is_compared_without_the_block(env: &Env) {
    let _module = Reloaded::with("negotiate=0");
    let pair = start_unlike(env, |job| job.index_bits = 4);
    pair.start();
    pair.check_traffic();

    let Pair { server, client } = &start_unlike(env, |job| job.lanes = 1);
    client.wait_connected(client.conn);
    assert_eq!(server.file.conn_connected(server.conn.handle), Ok(false));
}

/// Each host in turn sends to a receiver whose window is smaller than the sender's QP. How many
/// writes that gets at once shows whether credits are in force, here on a lane that has recovered.
fn pairing(env: &Env, server_offers: bool, client_offers: bool) {
    const WRITES: u32 = 60;
    const WINDOW: u32 = 47;
    let remote = env.remote();
    Filter::prepare(&remote.port);
    remote.channel.barrier();
    let offers = if remote.is_server() {
        server_offers
    } else {
        client_offers
    };
    let _module = (!offers).then(|| Reloaded::with("negotiate=0"));
    for server_sends in [true, false] {
        let sends = server_sends == remote.is_server();
        let mut config = env.new_job();
        (config.lanes, config.queue_depth) = (1, if sends { 2 * WRITES } else { 1 });
        let (end, target) = End::across(env, &config);
        end.exchange_checked(env, target);
        if sends {
            end.break_lane(target);
        }
        end.wait_counts(2);
        let latecomer = sends.then(|| end.sibling());
        let filter = (!sends).then(|| Filter::data(&end.port));
        remote.channel.barrier();
        if let Some(latecomer) = &latecomer {
            post_with_latecomer(&end, latecomer, target, WRITES);
        }
        remote.channel.barrier();
        drop(filter);
        if !sends {
            let on_qp = if server_offers && client_offers {
                WINDOW
            } else {
                WRITES
            };
            assert_eq!(writes_ahead_of_latecomer(&end, WRITES), on_qp);
        }
        remote.channel.barrier();
    }
}

fn both_offer(env: &Env) {
    pairing(env, true, true);
}

fn only_the_server_offers(env: &Env) {
    pairing(env, true, false);
}

fn only_the_client_offers(env: &Env) {
    pairing(env, false, true);
}

fn neither_offers(env: &Env) {
    pairing(env, false, false);
}
