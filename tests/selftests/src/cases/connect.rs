// SPDX-License-Identifier: GPL-2.0

//! CONN_CREATE, CONN_CONNECT, CONN_CONNECTED and CONN_GET_CONN_COUNT.

use super::prelude::*;
use rv::{Errno, Mtu};

pub const TESTS: &[Test] = tests![
    create_refuses_bad_arguments.roce_only(),
    create_gives_one_handle_for_each_peer.roce_only(),
    create_must_agree_with_the_job.roce_only(),
    connect_keeps_the_handle_after_a_wrong_source,
    connect_must_agree_with_create.roce_only(),
    connect_must_agree_with_the_recorded_path,
    unknown_handles_and_lanes,
    nothing_happens_before_the_client_connects,
    server_needs_no_connect,
    every_number_of_lanes,
    several_jobs_share_a_listener,
    missing_server_fails_the_client,
    other_service_id_fails_the_client,
    ranks_and_nodes_may_differ_as_their_links_do,
    path_that_the_server_cannot_take_fails_the_client.roce_only(),
    unresolvable_peer_fails_the_client.roce_only(),
];

type Create = rv_conn_create_params_in;
type Path = ib_user_path_rec;

/// A rank that would be the server, and its inputs. A server sends nothing of its own accord.
fn server(env: &Env) -> (Rank, Create, Path) {
    let (port, peer) = (&env.ports[0], &env.ports[1].as_peer());
    (
        Rank::attach(port, &env.new_job()),
        raw::create_params(port, peer),
        raw::path_record(port, peer),
    )
}

fn create_refuses_bad_arguments(env: &Env) {
    let (rank, params, _) = server(env);
    for (what, change) in changes![Create:
        |p| p.ah.grh.sgid_index += 1,
        |p| p.ah.port_num += 1,
        |p| p.ah.port_num = 0,
    ] {
        assert_errno!(
            rank.file.conn_create(changed(params, change)),
            EINVAL,
            "{what}"
        );
    }
    let itself = raw::create_params(&rank.port, &rank.port.as_peer());
    assert_errno!(rank.file.conn_create(itself), EINVAL);
    assert_errno!(
        rank.file.conn_create(changed(itself, |p| p.rem_addr ^= 1)),
        EINVAL
    );
    assert_errno!(
        rank.file
            .conn_create(changed(itself, |p| p.ah.is_global = 0)),
        EINVAL
    );
    let no_lid = changed(params, |p| p.ah.dlid = 0);
    assert_fields!(rank.file.conn_create(no_lid).unwrap(), handle: 1);
}

fn create_gives_one_handle_for_each_peer(env: &Env) {
    let (rank, params, _) = server(env);
    let peers = [
        params,
        changed(params, |p| p.rem_addr ^= 1),
        changed(params, |p| p.ah.grh.dgid[0] = 0xfd),
    ];
    let [a, b, c] = peers.map(|peer| rank.file.conn_create(peer).unwrap());
    assert_eq!([a.handle, b.handle, c.handle], [1, 2, 3]);
    let [a, b, c] = [a, b, c].map(|conn| conn.conn_handle);
    assert!(a != b && b != c && c != a);
    for peer in peers {
        assert_errno!(rank.file.conn_create(peer), EBUSY);
    }
    assert_errno!(
        rank.file.conn_create(changed(params, |p| p.ah.sl = 1)),
        EBUSY
    );
}

fn create_must_agree_with_the_job(env: &Env) {
    let (first, params, _) = server(env);
    let created = first.file.conn_create(params).unwrap();
    let second = Rank::attach(&first.port, &first.config);
    for (what, change) in changes![Create:
        |p| p.ah.dlid += 1,
        |p| p.ah.sl += 1,
        |p| p.ah.grh.traffic_class += 4,
        |p| p.ah.grh.flow_label += 1,
        |p| p.ah.grh.hop_limit -= 1,
    ] {
        assert_errno!(
            second.file.conn_create(changed(params, change)),
            EEXIST,
            "{what}"
        );
    }
    assert_eq!(second.file.conn_create(params), Ok(created));
}

fn connect_keeps_the_handle_after_a_wrong_source(env: &Env) {
    let (rank, params, path) = server(env);
    let handle = rank.file.conn_create(params).unwrap().handle;
    let wrong_source = changed(path, |p| p.sgid[15] ^= 1);
    assert_errno!(rank.file.conn_connect(handle, wrong_source), EINVAL);
    rank.file.conn_connect(handle, path).unwrap();
}

/// Creates a handle, and checks that connecting with `path` fails and takes the handle away.
#[track_caller]
fn assert_loses_handle(rank: &Rank, params: Create, path: Path, errno: Errno, what: &str) {
    let handle = rank.file.conn_create(params).expect(what).handle;
    assert_eq!(rank.file.conn_connect(handle, path), Err(errno), "{what}");
    assert_errno!(rank.file.conn_connected(handle), EINVAL, "{what}");
}

fn connect_must_agree_with_create(env: &Env) {
    let (rank, mut params, mut path) = server(env);
    params.ah.grh.flow_label = 0x12345;
    path.flow_label = 0x12345_u32.to_be();
    let keeper = Rank::attach(&rank.port, &rank.config);
    let kept = keeper.file.conn_create(params).unwrap().handle;
    for (what, change) in changes![Path:
        |p| p.dlid = p.dlid.swap_bytes(),
        |p| p.sl += 1,
        |p| p.dgid[15] ^= 1,
        |p| p.traffic_class += 4,
        |p| p.flow_label = p.flow_label.swap_bytes(),
        |p| p.hop_limit -= 1,
    ] {
        assert_loses_handle(&rank, params, changed(path, change), Errno::EINVAL, what);
    }
    keeper.file.conn_connect(kept, path).unwrap();
}

fn connect_must_agree_with_the_recorded_path(env: &Env) {
    let pair = Pair::new(env);
    for end in [&pair.server, &pair.client] {
        let rank = Rank::attach(&end.port, &end.config);
        let params = raw::create_params(&end.port, &end.peer);
        let path = raw::path_record(&end.port, &end.peer);
        let other_partition = changed(path, |p| p.pkey ^= 1_u16.to_be());
        assert_loses_handle(&rank, params, other_partition, Errno::EEXIST, "the P_Key");
        let harmless = changed(path, |p| (p.preference, p.numb_path) = (9, 9));
        end.file.conn_connect(end.conn.handle, harmless).unwrap();
    }
    pair.check_traffic();
    assert_fields!(pair.client.conn_stats(), req_sent: 2);
}

fn unknown_handles_and_lanes(env: &Env) {
    let (rank, params, path) = server(env);
    let file = &rank.file;
    let known = file.conn_create(params).unwrap().handle;
    for handle in [0, known + 1, known | (1 << 32), u64::MAX] {
        assert_errno!(file.conn_connect(handle, path), EINVAL);
        assert_errno!(file.conn_connected(handle), EINVAL);
        assert_errno!(file.conn_count(handle, 0), EINVAL);
    }
    assert_errno!(file.conn_stats(known + 1, None), EINVAL);
    assert_errno!(file.conn_stats(known, Some(2)), EINVAL);
    assert_errno!(file.conn_count(known, 2), EINVAL);
    assert_errno!(file.conn_count(known, 255), EINVAL);
}

fn nothing_happens_before_the_client_connects(env: &Env) {
    let pair = Pair::create(&env.ports, &env.new_job());
    pair.server.start();
    for (from, to) in pair.both_ways() {
        assert_eq!(from.file.conn_connected(from.conn.handle), Ok(false));
        assert_eq!(from.file.conn_count(from.conn.handle, 1), Ok(0));
        assert_errno!(from.file.post(from.write(to.inbox(), 1, 1)), EINVAL);
        assert_fields!(from.conn_stats(), req_sent: 0, resolve: 0);
    }
    pair.start();
    for end in [&pair.server, &pair.client] {
        assert_eq!(end.file.conn_count(end.conn.handle, 1), Ok(1));
    }
}

fn server_needs_no_connect(env: &Env) {
    let pair = Pair::create(&env.ports, &env.new_job());
    pair.client.start();
    pair.server.wait_connected(pair.server.conn);
    pair.client.wait_connected(pair.client.conn);
    pair.check_traffic();
}

fn every_number_of_lanes(env: &Env) {
    for lanes in [1, 3, RV_MAX_NUM_CONN as u8] {
        let mut config = env.new_job();
        (config.lanes, config.queue_depth) = (lanes, 1);
        let pair = Pair::connect(&env.ports, &config);
        pair.check_traffic();
        for lane in 0..lanes {
            let stats = pair.server.file.conn_stats(1, Some(lane)).unwrap();
            assert_fields!(stats, post_write: 1, recv_write_cqe: 1);
        }
    }
}

fn several_jobs_share_a_listener(env: &Env) {
    let first = Pair::new(env);
    let second = Pair::create(&env.ports, &env.new_job());
    drop(first);
    second.start();
    second.check_traffic();
}

/// Starts a client that cannot succeed, and checks how a failed connection answers.
#[track_caller]
fn assert_fails(client: &End) {
    client.start();
    client.wait_failed();
    wait_until("every lane to fail", || {
        (0..client.config.lanes).all(|lane| client.file.conn_count(1, lane) == Err(Errno::EIO))
    });
    assert_errno!(client.file.post(client.write(client.inbox(), 1, 1)), EIO);
    assert_fields!(client.conn_stats(), flags: RV_CONN_STAT_FLAG_CLIENT as u8);
    client.start();
    assert_eq!(client.try_event(), None);
}

fn missing_server_fails_the_client(env: &Env) {
    let [low, high] = &env.ports;
    let (_listening, config) = (Pair::new(env), env.new_job());
    let _without_a_connection = Rank::attach(low, &config);
    let client = End::create(high, low.as_peer(), &config);
    assert_fails(&client);
    assert_fields!(client.conn_stats(), req_sent: 2, rej_recv: 2, rep_recv: 0);
}

fn other_service_id_fails_the_client(env: &Env) {
    let ([low, high], mut config) = (&env.ports, env.new_job());
    let _server = End::create(low, high.as_peer(), &config);
    config.service_id = parameter("service_id") + 1;
    assert_fails(&End::create(high, low.as_peer(), &config));
}

/// What PSM3 passes where links have trained at other speeds, or ranks have other settings.
fn ranks_and_nodes_may_differ_as_their_links_do(env: &Env) {
    type Change = fn(&mut Create, &mut Path);
    let changes: [(&str, Change); 7] = [
        ("its own rate", |create, _| create.ah.static_rate = 16),
        ("both rates", |create, path| {
            (create.ah.static_rate, path.rate) = (16, 15)
        }),
        ("a lower MTU", |_, path| path.mtu = Mtu::Bytes256 as u32),
        ("a shorter lifetime", |_, path| path.packet_life_time -= 1),
        ("a longer lifetime", |_, path| path.packet_life_time += 1),
        ("limited membership", |_, path| {
            path.pkey &= 0x7fff_u16.to_be()
        }),
        ("path bits", |create, _| create.ah.src_path_bits += 1),
    ];
    for (what, change) in changes {
        for odd_one in 0..4 {
            // Two ranks at the server, and then two at the client.
            let config = env.new_job();
            let ranks = [0, 1, 2, 3].map(|number| {
                let (port, peer) = (&env.ports[number / 2], env.ports[1 - number / 2].as_peer());
                let rank = Rank::attach(port, &config);
                let (mut create, mut path) = (
                    raw::create_params(port, &peer),
                    raw::path_record(port, &peer),
                );
                if number == odd_one {
                    change(&mut create, &mut path);
                }
                let conn = rank.file.conn_create(create).expect(what);
                rank.file.conn_connect(conn.handle, path).expect(what);
                (rank, conn)
            });
            for (rank, conn) in &ranks {
                wait_until(what, || rank.file.conn_connected(conn.handle).expect(what));
            }
        }
    }
}

fn path_that_the_server_cannot_take_fails_the_client(env: &Env) {
    let mut pair = Pair::create(&env.ports, &env.new_job());
    if pair.server.port.mtu == Mtu::Bytes4096 {
        // No path has a larger one, so the partition has to stand in for it.
        let (port, peer) = (&pair.server.port, &pair.server.peer);
        let path = changed(raw::path_record(port, peer), |p| p.pkey ^= 1_u16.to_be());
        pair.server
            .file
            .conn_connect(pair.server.conn.handle, path)
            .unwrap();
    } else {
        pair.server.start();
        pair.client.peer.mtu = Mtu::Bytes4096;
        pair.client.rank.port.mtu = Mtu::Bytes4096;
    }
    assert_fails(&pair.client);
    assert_eq!(pair.server.file.conn_connected(1), Ok(false));
}

/// IPv4 has no way to IPv6, so nothing is sent.
fn unresolvable_peer_fails_the_client(env: &Env) {
    let port = &env.ports[0];
    let mut peer = port.as_peer();
    peer.gid = match port.gid.to_ipv4_mapped() {
        Some(_) => std::net::Ipv6Addr::LOCALHOST,
        None => std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped(),
    };
    let client = End::create(port, peer, &env.new_job());
    assert_fails(&client);
    assert_fields!(client.conn_stats(), resolve_fail: 2, req_sent: 0);
}
