// SPDX-License-Identifier: GPL-2.0

//! Several processes on one connection, and what fork and close do to it.

use super::prelude::*;
use crate::fixture::system::pinned_bytes;

pub const TESTS: &[Test] = tests![
    each_process_gets_its_own_events,
    connection_outlives_its_creator,
    child_shares_the_file_but_not_the_cache,
    child_keeps_the_file_open,
    close_waits_for_writes_in_flight,
    close_drops_every_reference,
    next_file_at_an_index_inherits_no_event,
];

fn each_process_gets_its_own_events(env: &Env) {
    const PAIRS: u64 = 3;
    const WRITES: u32 = 20;
    let config = env.new_job();
    // Process `number` trades writes with process `number ^ 1`, which is on the other port.
    let take_part = |number: u64, parent: &Channel| {
        let side = number as usize % 2;
        let end = End::create(&env.ports[side], env.ports[1 - side].as_peer(), &config);
        fill(&end.buffer, number);
        let target = parent.swap(end.inbox()).slice(PAGE..2 * PAGE).unwrap();
        end.start();
        end.wait_connected(end.conn);
        let ids = |number: u64| (0..WRITES).map(move |id| number as u32 * 1000 + id);
        for id in ids(number) {
            end.post(end.write(target, PAGE, id));
        }

        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for _ in 0..2 * WRITES {
            match end.next_event() {
                event if event.status != 0 => panic!("{event:?}"),
                event if event.is_send() => sent.push(event.wr_id as u32),
                event => received.push(event.immed - end.immediate(end.attached.rv_index, 0)),
            }
        }
        sent.sort();
        received.sort();
        assert_eq!(sent, Vec::from_iter(ids(number)));
        assert_eq!(received, Vec::from_iter(ids(number ^ 1)));
        let theirs = pattern(number ^ 1, end.buffer.len());
        assert_holds(&end.buffer, PAGE as usize, &theirs[..PAGE as usize]);

        parent.barrier();
        assert_eq!(end.try_event(), None);
        let stats = end.conn_stats();
        assert_eq!(stats.req_sent + stats.rep_sent, 2, "one connection in all");
        assert_fields!(stats, post_write: PAIRS * u64::from(WRITES));
    };
    let spawn = |number| Process::spawn(|parent| take_part(number, parent));
    let processes: Vec<_> = (0..2 * PAIRS).map(spawn).collect();
    let channels = || processes.iter().map(|process| &process.channel);
    let inboxes: Vec<RemoteBuffer> = channels().map(Channel::receive).collect();
    for (number, channel) in channels().enumerate() {
        channel.send(inboxes[number ^ 1]);
    }
    let marks: Vec<u64> = channels().map(Channel::receive).collect();
    channels()
        .zip(marks)
        .for_each(|(channel, mark)| channel.send(mark));
    processes.into_iter().for_each(Process::join);
}

fn connection_outlives_its_creator(env: &Env) {
    let creators = Pair::new(env);
    let heirs = Pair {
        server: creators.server.sibling(),
        client: creators.client.sibling(),
    };
    drop(creators);
    heirs.check_traffic();
    assert_fields!(heirs.break_and_recover(&heirs.client, &heirs.server), conn_count: 1);
    heirs.check_traffic();
}

fn child_shares_the_file_but_not_the_cache(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let child = Process::spawn(|parent| {
        let (file, mr) = (&server.file, &server.mr);
        assert_errno!(register(file, mr.addr, mr.length, mr.access), EINVAL);
        assert_errno!(file.dereg_mem(mr.dereg_params()), EINVAL);
        assert_errno!(file.evict_range(mr.addr, mr.length), EINVAL);
        assert_errno!(file.post(server.write(client.inbox(), 8, 1)), EINVAL);
        assert_fields!(server.cache_stats(), inuse: 1);
        assert_eq!(file.conn_connected(server.conn.handle), Ok(true));
        parent.barrier();
        assert_fields!(server.expect_received(), immed: 9);
    });
    child.channel.barrier();
    client.post(client.write(server.inbox(), 8, 9));
    client.expect_sent();
    child.join();
    client.send_checked(server, 10);
}

fn child_keeps_the_file_open(env: &Env) {
    let params = attach_params(env);
    let file = open();
    file.attach(params).unwrap();
    let child = Process::spawn(Channel::barrier);
    drop(file);
    assert_fields!(open().attach(params).unwrap(), rv_index: 1);
    child.kill();
    assert_fields!(open().attach(params).unwrap(), rv_index: 0);
}

fn close_waits_for_writes_in_flight(env: &Env) {
    const WRITES: u32 = 16;
    let Pair { server, client } = &Pair::new(env);
    let leaver = client.sibling();
    let data = fill(&leaver.buffer, 1);
    for id in 0..WRITES {
        leaver.post(leaver.write(server.inbox(), data.len() as u64, id));
    }
    drop(leaver);
    let stats = client.conn_stats();
    assert_fields!(stats, outstand_send_write: 0, send_write_cqe: u64::from(WRITES), dreq_sent: 0);
    server.wait_unread(WRITES as usize);
    assert_holds(&server.buffer, 0, &data);
    assert_eq!(client.try_event(), None);
}

fn close_drops_every_reference(env: &Env) {
    let rank = Rank::attach(&env.ports[0], &env.new_job());
    let [held, idle, doomed] = [pages(1), pages(2), pages(4)];
    for buffer in [&held, &held, &doomed] {
        rank.register(buffer);
    }
    rank.deregister(&rank.register(&idle));
    replace_pages(&doomed, 0, 1);
    assert_eq!(pinned_bytes(), 7 * PAGE);
    drop(rank);
    assert_eq!(pinned_bytes(), 0);
}

fn next_file_at_an_index_inherits_no_event(env: &Env) {
    let config = changed(env.new_job(), |job| job.index_bits = 1);
    let Pair { server, client } = &Pair::connect(&env.ports, &config);
    for id in 0..3 {
        let tenant = client.sibling();
        assert_fields!(tenant.attached, rv_index: 1);
        server.send_checked(&tenant, id);
        tenant.post(tenant.write(server.inbox(), 4 * PAGE, id));
        drop(tenant);
        assert_fields!(server.expect_received(), immed: id);
    }
}
