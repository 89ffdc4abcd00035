// SPDX-License-Identifier: GPL-2.0

//! Lanes that break under traffic from several processes, and the duties that PSM3 relies on.
//!
//! - *Barrier:* once a lane's count has passed a write's, that write is in the receiver's ring, or
//!   it never arrives.
//! - *Progress:* the count passes that of every write that failed.
//! - *Consistency:* a write's count is that of its QP. One too low would break the barrier, and one
//!   too high would break progress, since every round ends with all lanes at rest.
//!
//! Each process has a rank in both jobs, so it can look at a receiver's ring at the very moment
//! that it sees the sender's count rise.

use super::prelude::*;
use fastrand::Rng;
use rv::{Buffer, Errno};

pub const TESTS: &[Test] = tests![dozens_under_traffic, a_thousand_under_traffic.soak_only()];

const PROCESSES: u64 = 3;
const LANES: usize = 2;
/// The writes of one process in each direction in one round.
const MOST_WRITES: usize = 12;
/// The room for each write, which is more than one packet of the smallest usual MTU.
const SLOT: usize = 1280;

// What the parent tells a process to do in a round.
const BREAK_AS_CLIENT: u64 = 1 << 0;
const BREAK_AS_SERVER: u64 = 1 << 1;
const STOP: u64 = 1 << 2;

fn dozens_under_traffic(env: &Env) {
    break_lanes(env, 36);
}

fn a_thousand_under_traffic(env: &Env) {
    break_lanes(env, 1000);
}

fn counts(end: &End) -> [u32; LANES] {
    std::array::from_fn(|lane| end.file.conn_count(end.conn.handle, lane as u8).unwrap())
}

fn break_lanes(env: &Env, failures: u32) {
    let config = Config {
        lanes: LANES as u8,
        // So few that events are often held back when a lane breaks.
        ring_slots: 6,
        ..env.new_job()
    };
    let pair = Pair::connect(&env.ports, &config);
    let mut rng = env.rng();
    let processes: Vec<_> = (0..PROCESSES)
        .map(|_| {
            let rng = rng.fork();
            Process::spawn(|parent| take_part(&pair, parent, rng))
        })
        .collect();
    processes.iter().for_each(|it| it.channel.barrier());

    let (mut failed_but_arrived, mut lost) = (0, 0);
    while pair.client.conn_stats().conn_recovery < failures {
        let breakers = [(); 2].map(|()| rng.u64(..PROCESSES));
        let sides = rng.u64(1..=BREAK_AS_CLIENT | BREAK_AS_SERVER);
        for (process, number) in processes.iter().zip(0..) {
            let chosen = |side: usize| u64::from(breakers[side] == number) << side;
            process.channel.send(sides & (chosen(0) | chosen(1)));
        }
        for process in &processes {
            failed_but_arrived += process.channel.receive::<u64>();
            lost += process.channel.receive::<u64>();
        }
    }
    for process in processes {
        process.channel.send(STOP);
        process.join();
    }

    let stats = pair.client.conn_stats();
    let (recoveries, writes) = (
        stats.conn_recovery,
        stats.post_write + pair.server.conn_stats().post_write,
    );
    println!(
        "{recoveries} recoveries, {writes} writes: {lost} lost, {failed_but_arrived} failed but arrived"
    );
    assert!(lost > 0, "no failure caught a good write in flight");
    for (from, to) in pair.both_ways() {
        assert_fields!(from.conn_stats(), outstand_send_write: 0);
        from.send_checked(to, 1);
    }
}

fn take_part(pair: &Pair, parent: &Channel, mut rng: Rng) {
    let ends = [pair.client.sibling(), pair.server.sibling()];
    let mut flows = [Flow::new(&ends[0], &ends[1]), Flow::new(&ends[1], &ends[0])];
    parent.barrier();
    loop {
        let order: u64 = parent.receive();
        if order == STOP {
            break;
        }
        for (side, flow) in flows.iter_mut().enumerate() {
            flow.begin_round(order & (1 << side) != 0, &mut rng);
        }
        wait_until("every write to be accounted for", || {
            for side in [0, 1] {
                flows[side].post_some(&mut rng);
                flows[side].judge_writes_on_old_qps();
            }
            for (side, end) in ends.iter().enumerate() {
                while let Some(event) = end.try_event() {
                    match event.is_send() {
                        true => flows[side].sent(event),
                        false => flows[1 - side].received(event),
                    }
                }
            }
            flows.iter().all(Flow::is_settled)
        });
        let failed = flows.iter().flat_map(|flow| &flow.writes);
        let failed = failed.filter(|write| write.succeeded == Some(false) && !write.breaks_lane);
        for arrived in [true, false] {
            parent.send(failed.clone().filter(|it| it.arrived == arrived).count() as u64);
        }
    }
    for flow in &flows {
        flow.assert_nothing_came_late();
        assert_eq!((flow.to.try_event(), flow.to.ring.lost()), (None, 0));
    }
}

#[derive(Debug)]
struct Write {
    len: usize,
    breaks_lane: bool,
    posted: rv_post_write_params_out,
    succeeded: Option<bool>,
    arrived: bool,
    /// What the receiver's ring said once the count had risen.
    verdict: Option<bool>,
}

/// One process's writes in one direction. Write `n` of a round goes to slot `n`.
struct Flow<'a> {
    from: &'a End,
    to: &'a End,
    destination: Buffer,
    target: RemoteBuffer,
    /// The ID of the round's first write.
    first_id: u32,
    bad_write: Option<usize>,
    writes: Vec<Write>,
}

impl<'a> Flow<'a> {
    fn new(from: &'a End, to: &'a End) -> Self {
        let destination = Buffer::new(MOST_WRITES * SLOT).unwrap();
        Self {
            from,
            to,
            target: to.target(&to.register(&destination)),
            destination,
            first_id: 0,
            bad_write: None,
            writes: Vec::new(),
        }
    }

    fn begin_round(&mut self, breaks_lane: bool, rng: &mut Rng) {
        self.assert_nothing_came_late();
        self.first_id += self.writes.len() as u32;
        self.writes.clear();
        self.bad_write = breaks_lane.then(|| rng.usize(..MOST_WRITES / 2));
    }

    fn data(&self, slot: usize, len: usize) -> Vec<u8> {
        pattern(u64::from(self.first_id) + slot as u64, len)
    }

    /// Posts a burst, unless the lanes are recovering.
    fn post_some(&mut self, rng: &mut Rng) {
        let first = self.writes.len();
        for slot in first..MOST_WRITES.min(first + rng.usize(1..=6)) {
            let len = if rng.bool() { SLOT } else { rng.usize(1..64) };
            let (offset, breaks_lane) = (slot * SLOT, self.bad_write == Some(slot));
            self.from.buffer.write_at(offset, &self.data(slot, len));
            let id = self.first_id + slot as u32;
            let mut write = self.from.write(self.target, len as u64, id);
            write.loc_addr += offset as u64;
            write.rem_addr += offset as u64;
            write.rkey ^= u32::from(breaks_lane) << 7;

            let before = counts(self.from);
            let posted = match self.from.file.post(write) {
                Err(Errno::EAGAIN | Errno::ENOMEM) => return,
                result => result.unwrap(),
            };
            let lane = usize::from(posted.sconn_index);
            let possible = before[lane]..=counts(self.from)[lane];
            assert!(possible.contains(&posted.conn_count), "{posted:?}");
            self.writes.push(Write {
                len,
                breaks_lane,
                posted,
                succeeded: None,
                arrived: false,
                verdict: None,
            });
        }
    }

    /// Does what PSM3 does: scans the ring, and reuses the buffer of a write that is not there.
    fn judge_writes_on_old_qps(&mut self) {
        let counts = counts(self.from);
        let unread: Vec<Event> = self.to.ring.unread().map(Event::from).collect();
        for (slot, write) in self.writes.iter_mut().enumerate() {
            let count = counts[usize::from(write.posted.sconn_index)];
            if write.verdict.is_none() && count > write.posted.conn_count {
                let immed = self
                    .to
                    .immediate(self.target.rank, self.first_id + slot as u32);
                let in_ring = unread.iter().any(|it| !it.is_send() && it.immed == immed);
                write.verdict = Some(write.arrived || in_ring);
                if write.verdict == Some(false) {
                    self.destination.write_at(slot * SLOT, &[0; SLOT]);
                }
            }
        }
    }

    #[track_caller]
    fn slot_of(&self, id: u32) -> usize {
        let slot = id.wrapping_sub(self.first_id) as usize;
        assert!(slot < self.writes.len(), "a stray event for write {id}");
        slot
    }

    fn sent(&mut self, event: Event) {
        let slot = self.slot_of(event.wr_id as u32);
        let write = &mut self.writes[slot];
        assert_eq!(write.succeeded, None, "a second event for {write:?}");
        write.succeeded = Some(event.status == 0);
    }

    fn received(&mut self, event: Event) {
        let slot = self.slot_of(event.immed ^ self.to.immediate(self.target.rank, 0));
        let write = &self.writes[slot];
        assert!(!write.arrived && !write.breaks_lane, "delivered: {write:?}");
        assert_ne!(write.verdict, Some(false), "after the barrier: {write:?}");
        assert_eq!(event.len as usize, write.len);
        assert_holds(&self.destination, slot * SLOT, &self.data(slot, write.len));
        self.destination.write_at(slot * SLOT, &[0; SLOT]);
        self.writes[slot].arrived = true;
    }

    fn is_settled(&self) -> bool {
        let is_settled = |write: &Write| match write.succeeded {
            None => false,
            Some(true) => {
                assert_ne!(write.verdict, Some(false), "not in the ring: {write:?}");
                write.arrived
            }
            Some(false) => write.verdict == Some(write.arrived),
        };
        self.writes.len() == MOST_WRITES && self.writes.iter().all(is_settled)
    }

    /// Every slot was cleared when its write arrived or was given up.
    fn assert_nothing_came_late(&self) {
        assert_holds(&self.destination, 0, &[0; MOST_WRITES * SLOT]);
    }
}
