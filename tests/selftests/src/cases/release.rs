// SPDX-License-Identifier: GPL-2.0

//! CONN_RELEASE.

use super::prelude::*;

pub const TESTS: &[Test] = tests![
    handle_is_gone_for_good,
    refuses_bad_arguments,
    last_release_closes_the_connection,
    writes_in_flight_complete_first,
    dead_peer_can_be_replaced,
    replacement_waits_for_no_other_file,
];

fn pair(env: &Env) -> Pair {
    env.require(RV_CAP_CONN_RELEASE);
    Pair::new(env)
}

fn release(end: &End) {
    end.file.conn_release(end.conn.handle).unwrap();
}

/// Trades the handle for a new one to the same peer.
fn renew(end: &mut End) {
    release(end);
    end.conn = end.create(&end.peer);
}

fn handle_is_gone_for_good(env: &Env) {
    let Pair { server, mut client } = pair(env);
    let _keeper = client.sibling();
    let (old, stale_write) = (client.conn, client.write(server.inbox(), 8, 1));
    renew(&mut client);
    assert_ne!(client.conn.handle, old.handle);
    assert_eq!(
        client.conn.conn_handle, old.conn_handle,
        "the same connection"
    );

    let file = &client.file;
    assert_errno!(file.post(stale_write), EINVAL);
    assert_errno!(file.conn_connected(old.handle), EINVAL);
    assert_errno!(file.conn_count(old.handle, 0), EINVAL);
    assert_errno!(file.conn_stats(old.handle, None), EINVAL);
    assert_errno!(file.conn_release(old.handle), EINVAL);
    assert_fields!(client.send_checked(&server, 2), conn_count: 1);
}

fn refuses_bad_arguments(env: &Env) {
    let pair = pair(env);
    let (file, handle) = (&pair.client.file, pair.client.conn.handle);
    for (what, change) in changes![rv_conn_release_params:
        |p| p.handle = 0,
        |p| p.handle += 1,
        |p| p.flags = 1,
        |p| p.reserved = 1,
    ] {
        let mut params = changed(
            rv_conn_release_params {
                handle,
                ..Default::default()
            },
            change,
        );
        // SAFETY: The type is the command's, and holds no address.
        let result = unsafe { file.ioctl(RV_IOCTL_CONN_RELEASE, (&raw mut params).cast()) };
        assert_errno!(result, EINVAL, "{what}");
    }
    pair.check_traffic();
}

fn last_release_closes_the_connection(env: &Env) {
    let Pair { server, client } = &pair(env);
    let sibling = client.sibling();
    release(client);
    assert_fields!(client.file.conn_stats(0, None).unwrap(), num_conn: 0);
    server.send_checked(client, 1);
    release(&sibling);
    server.wait_failed();
}

fn writes_in_flight_complete_first(env: &Env) {
    let Pair { server, client } = &pair(env);
    for id in 0..8 {
        client.post(client.write(server.inbox(), 4 * PAGE, id));
    }
    release(client);
    for _ in 0..8 {
        assert_fields!(client.expect_sent(), conn_handle: client.conn.conn_handle);
        server.expect_received();
    }
}

/// The survivor is the server, and then the client. Its file, ring and keys stay as they are.
fn dead_peer_can_be_replaced(env: &Env) {
    let Pair { server, client } = pair(env);
    replace_peer(server, client, |_| {});
    let Pair { server, client } = pair(env);
    replace_peer(client, server, |_| {});
}

/// `then` gets the victim's successor, once that is connected.
#[track_caller]
fn replace_peer(mut survivor: End, victim: End, then: impl FnOnce(&End)) {
    let (port, peer, old) = (victim.port.clone(), victim.peer, survivor.conn);
    drop(victim);
    survivor.wait_failed();
    renew(&mut survivor);
    assert_ne!(survivor.conn.conn_handle, old.conn_handle);
    assert_eq!(
        survivor.file.conn_connected(survivor.conn.handle),
        Ok(false)
    );

    let successor = End::create(&port, peer, &survivor.config);
    for end in [&survivor, &successor] {
        end.start();
    }
    for (from, to) in [(&survivor, &successor), (&successor, &survivor)] {
        from.wait_connected(from.conn);
        from.send_checked(to, 1);
    }
    then(&successor);
}

fn replacement_waits_for_no_other_file(env: &Env) {
    let Pair { server, client } = pair(env);
    let mut straggler = server.sibling();
    replace_peer(server, client, |successor| {
        assert_errno!(straggler.file.conn_connected(straggler.conn.handle), EIO);
        renew(&mut straggler);
        assert_fields!(straggler.send_checked(successor, 1), conn_count: 1);
    });
}
