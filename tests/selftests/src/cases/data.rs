// SPDX-License-Identifier: GPL-2.0

//! The bytes that writes deliver.

use super::prelude::*;
use rv::Buffer;

pub const TESTS: &[Test] = tests![
    odd_sizes_and_offsets,
    unaligned_registrations,
    empty_write_carries_only_its_tag,
    largest_registration,
    both_ways_at_once,
    threads_post_at_once,
    random_writes.campaign(),
    between_two_hosts.group(Group::TwoNode),
];

/// Writes `len` bytes, and checks all of the receiver's buffer, so that a stray byte shows.
#[track_caller]
fn transfer(from: &End, to: &End, source: u64, destination: u64, len: u64) {
    let (data, mut expected) = (from.buffer.to_vec(), to.buffer.to_vec());
    expected[destination as usize..][..len as usize]
        .copy_from_slice(&data[source as usize..][..len as usize]);
    let mut write = from.write(to.inbox(), len, 1);
    write.loc_addr += source;
    write.rem_addr += destination;
    from.post(write);
    assert_eq!(u64::from(from.expect_sent().len), len);
    assert_eq!(u64::from(to.expect_received().len), len);
    assert_holds(&to.buffer, 0, &expected);
}

fn odd_sizes_and_offsets(env: &Env) {
    let pair = Pair::new(env);
    let cases = [
        (0, 0, 1),
        (1, 2, 3),
        (PAGE - 1, PAGE - 1, 2),
        (7, 3 * PAGE + 1, 1023),
        (PAGE + 5, 11, 1025),
        (3, PAGE - 2, PAGE + 1),
        (PAGE - 3, 1, 2 * PAGE + 7),
        (4 * PAGE - 1, 4 * PAGE - 1, 1),
        (0, 0, 4 * PAGE),
    ];
    for (from, to) in pair.both_ways() {
        fill(&from.buffer, 1);
        fill(&to.buffer, 2);
        for (source, destination, len) in cases {
            transfer(from, to, source, destination, len);
        }
    }
}

/// The iova is that of the byte asked for, whether the entry is new or was found in the cache.
fn unaligned_registrations(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let (source, destination) = (pages(3), pages(3));
    let data = fill(&source, 1);
    let mut expected = fill(&destination, 2);
    for (from, to, len) in [(123, 4001, 2 * PAGE - 9), (PAGE + 77, 2 * PAGE + 5, 99)] {
        let local = register(&client.file, address(&source) + from, len, WRITABLE).unwrap();
        let remote = register(&server.file, address(&destination) + to, len, WRITABLE).unwrap();
        client.post(client.write_params(client.conn, &local, server.target(&remote), 1));
        client.expect_sent();
        server.expect_received();
        expected[to as usize..][..len as usize]
            .copy_from_slice(&data[from as usize..][..len as usize]);
        assert_holds(&destination, 0, &expected);
    }
    assert_fields!(server.cache_stats(), hit: 1);
}

fn empty_write_carries_only_its_tag(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    fill(&client.buffer, 1);
    transfer(client, server, 0, 0, 0);
}

fn largest_registration(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let len = client.attached.max_fmr_size.min(2 * MIB);
    let [source, destination] = [(); 2].map(|()| Buffer::new(len as usize).unwrap());
    let data = fill(&source, 1);
    let (local, remote) = (client.register(&source), server.register(&destination));
    client.post(client.write_params(client.conn, &local, server.target(&remote), 1));
    client.expect_sent();
    assert_eq!(u64::from(server.expect_received().len), len);
    assert_holds(&destination, 0, &data);
}

/// Write `id` of the many that together copy the first page of one buffer to the second of another.
fn slice(from: &End, to: &End, id: u32, count: u32) -> rv_post_write_params_in {
    let len = PAGE / u64::from(count);
    let mut write = from.write(to.inbox(), len, id);
    write.loc_addr += u64::from(id) * len;
    write.rem_addr += PAGE + u64::from(id) * len;
    write
}

fn both_ways_at_once(env: &Env) {
    const WRITES: u32 = 16;
    let pair = Pair::new(env);
    fill(&pair.server.buffer, 1);
    fill(&pair.client.buffer, 2);
    for id in 0..WRITES {
        for (from, to) in pair.both_ways() {
            from.post(slice(from, to, id, WRITES));
        }
    }
    for (from, to) in pair.both_ways() {
        let events: Vec<_> = (0..2 * WRITES).map(|_| to.next_event()).collect();
        assert!(events.iter().all(|event| event.status == 0), "{events:?}");
        let sends = events.iter().filter(|event| event.is_send()).count();
        assert_eq!(sends, WRITES as usize);
        let data = from.buffer.to_vec();
        assert_holds(&to.buffer, PAGE as usize, &data[..PAGE as usize]);
    }
}

fn threads_post_at_once(env: &Env) {
    const THREADS: u32 = 4;
    const WRITES: u32 = 64;
    let Pair { server, client } = &Pair::new(env);
    let data = fill(&client.buffer, 1);
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            scope.spawn(move || {
                for id in (first..WRITES).step_by(THREADS as usize) {
                    client.post(slice(client, server, id, WRITES));
                }
            });
        }
    });
    let mut sent: Vec<_> = (0..WRITES).map(|_| client.expect_sent().wr_id).collect();
    let arrivals = (0..WRITES).map(|_| server.expect_received().immed.into());
    let mut received: Vec<u64> = arrivals.collect();
    sent.sort();
    received.sort();
    assert_eq!(sent, Vec::from_iter(0..WRITES.into()));
    assert_eq!(received, sent);
    assert_holds(&server.buffer, PAGE as usize, &data[..PAGE as usize]);
}

fn random_writes(env: &Env) {
    let pair = Pair::new(env);
    let size = End::BUFFER_PAGES * PAGE;
    let mut rng = env.rng();
    for _ in env.rounds(20) {
        let (from, to) = pair.both_ways()[rng.usize(..2)];
        fill(&from.buffer, rng.u64(..));
        let len = rng.u64(1..=size);
        transfer(
            from,
            to,
            rng.u64(..=size - len),
            rng.u64(..=size - len),
            len,
        );
    }
}

fn between_two_hosts(env: &Env) {
    let (end, target) = End::across(env, &env.new_job());
    end.exchange_checked(env, target);
}
