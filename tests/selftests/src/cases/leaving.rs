// SPDX-License-Identifier: GPL-2.0

//! Ranks and jobs that leave in good order, and what that does to those who stay.

use super::prelude::*;
use crate::fixture::filter::Filter;
use std::thread;

pub const TESTS: &[Test] = tests![
    connection_lasts_as_long_as_its_job,
    release_closes_what_an_earlier_rank_left,
    failed_connection_without_handles_is_replaced,
    close_overtakes_an_acknowledgement.group(Group::Disruptive),
    last_writes_succeed.campaign(),
];

/// A rank of the same job that has no handle.
fn bystander(end: &End) -> Rank {
    Rank::attach(&end.port, &end.config)
}

fn connection_lasts_as_long_as_its_job(env: &Env) {
    for server_leaves in [false, true] {
        let Pair { server, client } = Pair::new(env);
        let (leaver, peer) = if server_leaves {
            (server, client)
        } else {
            (client, server)
        };
        let (stayer, to) = (bystander(&leaver), leaver.peer);
        drop(leaver);
        peer.post(peer.write(
            RemoteBuffer {
                rank: 0,
                ..peer.inbox()
            },
            0,
            1,
        ));
        peer.expect_sent();

        let latecomer = End::create(&stayer.port, to, &stayer.config);
        latecomer.start();
        latecomer.wait_connected(latecomer.conn);
        assert_fields!(latecomer.send_checked(&peer, 2), conn_count: 1);
        assert_fields!(peer.send_checked(&latecomer, 3), conn_count: 1);
        drop((latecomer, stayer));
        peer.wait_failed();
    }
}

fn release_closes_what_an_earlier_rank_left(env: &Env) {
    env.require(RV_CAP_CONN_RELEASE);
    let Pair { server, client } = Pair::new(env);
    let (stayer, peer) = (bystander(&client), client.peer);
    drop(client);
    // A handle that a bad path destroys is not a release.
    let path = changed(raw::path_record(&stayer.port, &peer), |path| path.sl += 1);
    assert_errno!(
        stayer.file.conn_connect(stayer.create(&peer).handle, path),
        EINVAL
    );
    let conn = stayer.create(&peer);
    assert_eq!(stayer.file.conn_connected(conn.handle), Ok(true));
    stayer.file.conn_release(conn.handle).unwrap();
    server.wait_failed();
}

fn failed_connection_without_handles_is_replaced(env: &Env) {
    let Pair { server, client } = Pair::new(env);
    let (_stayer, config) = (bystander(&server), server.config.clone());
    drop(server);
    drop(client);
    wait_until("the peer's close to arrive", || {
        let probe = End::create(&env.ports[0], env.ports[1].as_peer(), &config);
        probe.file.conn_connected(probe.conn.handle) == Ok(false)
    });
    Pair::connect(&env.ports, &config).check_traffic();
}

/// The sender gets no RC packet until the receiver has read the event, and has closed.
fn close_overtakes_an_acknowledgement(env: &Env) {
    let wire = Wire::add();
    let ports = wire.ipv4();
    Filter::prepare(&ports[0]);
    let Pair { server, client } = wire.connect(&ports, &env.new_job());
    let filter = Filter::data(&ports[0]);
    server.post(server.write(client.inbox(), 8, 7));
    client.expect_received();
    drop(client);
    server.wait_failed();
    drop(filter);
    assert_fields!(server.expect_sent(), wr_id: 7);
    wait_until("both answers", || server.conn_stats().drep_sent == 2);
}

/// Each rank leaves as soon as it has read its own events.
fn last_writes_succeed(env: &Env) {
    for _ in env.rounds(20) {
        let Pair { server, client } = Pair::new(env);
        let sibling = client.sibling();
        let (lone, others) = (server.inbox(), [client.inbox(), sibling.inbox()]);
        thread::scope(|scope| {
            for (end, targets) in [
                (server, others.to_vec()),
                (client, vec![lone]),
                (sibling, vec![lone]),
            ] {
                scope.spawn(move || {
                    for target in &targets {
                        end.post(end.write(*target, PAGE, 1));
                    }
                    for _ in 0..2 * targets.len() {
                        assert_fields!(end.next_event(), status: 0);
                    }
                });
            }
        });
    }
}
