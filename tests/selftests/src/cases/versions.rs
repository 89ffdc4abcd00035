// SPDX-License-Identifier: GPL-2.0

//! Versions of the ABI, and the bytes that each command reads and writes.
//!
//! Numbers and offsets are spelled out, as they are in a client that was built long ago.

use super::prelude::*;
use crate::fixture::mapping::Mapping;
use nix::unistd::{Whence, lseek, read, write};

pub const TESTS: &[Test] = tests![
    capability_and_query_agree,
    capability_takes_any_version_from_1_3,
    client_of_1_1,
    client_of_1_2,
    client_of_1_3,
    client_of_1_4,
    client_of_1_5,
    client_of_1_6,
    every_variant_works_at_every_version,
    last_declared_version_counts,
    commands_keep_to_their_sizes.roce_only(),
    unreadable_arguments,
    unwritable_arguments,
    unknown_commands,
    only_ioctl_and_mmap_do_anything,
];

const CAPABILITY: u32 = 0xc040_1bfc;
const QUERY_R2: u32 = 0x8040_1bfc;
const ATTACH: u32 = 0xc0a0_1bf1;
const ATTACH_R5: u32 = 0xc098_1bf1;
const REG_MEM: u32 = 0xc040_1bf3;
const REG_MEM_R4: u32 = 0xc038_1bf3;
const REG_MEM_R1: u32 = 0xc030_1bf3;
const DEREG_MEM: u32 = 0x4020_1bf4;
const EVICT: u32 = 0xc020_1bf6;
const GET_CACHE_STATS: u32 = 0x8070_1bf7;
const CONN_CREATE: u32 = 0xc030_1bf8;
const CONN_CONNECT: u32 = 0x4048_1bf9;
const CONN_CONNECTED: u32 = 0x4008_1bfa;
const POST: u32 = 0xc050_1bfb;
const CONN_GET_STATS: u32 = 0xc138_1bfd;
const GET_EVENT_STATS: u32 = 0x8030_1bfe;
const CONN_GET_CONN_COUNT: u32 = 0xc010_1bff;

/// Fills every byte that a test does not set, so padding is never zero by luck.
const JUNK: u8 = 0xa5;

/// The argument of one command. It ends where its page does, and the next page is inaccessible.
struct Argument {
    command: u32,
    size: u64,
    memory: Mapping,
}

impl Argument {
    fn new(command: u32) -> Self {
        let memory = Mapping::private(2);
        memory.write(0, &[JUNK; PAGE as usize]);
        memory.protect(PAGE, PAGE, libc::PROT_NONE);
        Self {
            command,
            size: ((command >> 16) & 0x3fff).into(),
            memory,
        }
    }

    fn bytes(self, offset: u64, bytes: &[u8]) -> Self {
        self.memory.write(PAGE - self.size + offset, bytes);
        self
    }

    /// Sets integers, each given as its offset, its size and its value.
    fn set(self, members: &[(u64, usize, u64)]) -> Self {
        members.iter().fold(self, |this, &(offset, size, value)| {
            this.bytes(offset, &value.to_le_bytes()[..size])
        })
    }

    fn get(&self, offset: u64, size: u64) -> u64 {
        let mut bytes = self.memory.read(PAGE - self.size + offset, size);
        bytes.resize(8, 0);
        u64::from_le_bytes(bytes.try_into().unwrap())
    }

    fn read_only(self) -> Self {
        self.memory.protect(0, PAGE, libc::PROT_READ);
        self
    }

    /// Checks that success changes only the first `output` bytes, and failure none.
    #[track_caller]
    fn call(&self, file: &raw::File, output: u64) -> raw::Result<u32> {
        let start = PAGE - self.size;
        let before = self.memory.read(0, PAGE);
        // SAFETY: The argument is in our own mapping, and names only the buffers of tests.
        let result = unsafe { file.ioctl(self.command, self.memory.at(start)) };
        let mut after = self.memory.read(0, PAGE);
        if result.is_ok() {
            let range = start as usize..(start + output) as usize;
            after[range.clone()].copy_from_slice(&before[range]);
        }
        assert!(after == before, "{:#x} wrote too much", self.command);
        result
    }

    #[track_caller]
    fn succeed(self, file: &raw::File, output: u64) -> Self {
        assert_eq!(self.call(file, output), Ok(0), "{:#x}", self.command);
        self
    }
}

fn capability(major: u64, minor: u64) -> Argument {
    Argument::new(CAPABILITY).set(&[(0, 2, major), (2, 2, minor)])
}

/// Opens the device as a client of ABI 1.`minor` does.
fn declare(minor: u64) -> raw::File {
    let file = raw::File::open().unwrap();
    let query = match minor {
        ..=2 => Argument::new(QUERY_R2),
        _ => capability(1, minor),
    };
    let answer = query.succeed(&file, 64);
    assert_eq!((answer.get(0, 2), answer.get(2, 2)), (1, 6));
    file
}

fn attach(command: u32, input: &rv_attach_params_in) -> Argument {
    let name = input.dev_name.iter().take_while(|&&byte| byte != 0);
    let name: Vec<u8> = name.map(|&byte| byte as u8).chain([0]).collect();
    let argument = Argument::new(command)
        .bytes(0, &name)
        .bytes(80, &input.loc_gid)
        .bytes(96, &input.job_key)
        .set(&[
            (64, 4, 3),
            (68, 1, 1),
            (69, 1, input.port_num.into()),
            (70, 1, input.num_conn.into()),
            (72, 4, input.loc_addr.into()),
            (76, 1, input.index_bits.into()),
            (78, 2, input.loc_gid_index.into()),
            (112, 1, input.job_key_len.into()),
            (120, 8, 0),
            (136, 4, input.cq_entries.into()),
            (140, 4, input.q_depth.into()),
            (144, 4, input.reconnect_timeout.into()),
            (148, 4, 0),
        ]);
    match command {
        ATTACH => argument.set(&[(152, 4, 16)]),
        _ => argument,
    }
}

fn reg_mem(command: u32, addr: u64, length: u64) -> Argument {
    Argument::new(command).set(&[(8, 8, addr), (16, 8, length), (24, 4, WRITABLE.into())])
}

/// A whole session against a current peer, in which both ends send.
fn run_client(env: &Env, minor: u64, attach_command: u32, reg_command: u32) {
    let ([low, high], config) = (&env.ports, env.new_job());
    let server = End::create(low, high.as_peer(), &config);

    let file = declare(minor);
    let input = raw::attach_params(high, &config).unwrap();
    let output_size = if minor >= 4 { 24 } else { 16 };
    let output = attach(attach_command, &input).succeed(&file, output_size);
    let values = [0, 4, 8, 12].map(|offset| output.get(offset, 4) as u32);
    assert_eq!(values, [0, 3, input.q_depth, input.reconnect_timeout]);
    if minor >= 4 {
        assert_eq!(output.get(16, 8), server.attached.max_fmr_size);
    }

    let buffer = pages(1);
    let keys = reg_mem(reg_command, address(&buffer), PAGE).succeed(&file, 24);
    let mr = Mr {
        addr: address(&buffer),
        length: PAGE,
        access: WRITABLE,
        handle: keys.get(0, 8),
        iova: keys.get(8, 8),
        lkey: keys.get(16, 4) as u32,
        rkey: keys.get(20, 4) as u32,
    };
    let rank = Rank {
        ring: raw::Ring::map(&file, config.ring_slots).unwrap(),
        file,
        port: high.clone(),
        config,
        attached: Default::default(),
    };
    let client = End {
        conn: rank.create(&low.as_peer()),
        peer: low.as_peer(),
        rank,
        buffer,
        mr,
    };
    let pair = Pair { server, client };
    pair.start();
    pair.check_traffic();
    pair.client.deregister(&mr);
}

fn client_of_1_1(env: &Env) {
    run_client(env, 1, ATTACH_R5, REG_MEM_R1);
}

fn client_of_1_2(env: &Env) {
    run_client(env, 2, ATTACH_R5, REG_MEM_R4);
}

fn client_of_1_3(env: &Env) {
    run_client(env, 3, ATTACH_R5, REG_MEM_R4);
}

fn client_of_1_4(env: &Env) {
    run_client(env, 4, ATTACH_R5, REG_MEM_R4);
}

fn client_of_1_5(env: &Env) {
    run_client(env, 5, ATTACH_R5, REG_MEM);
}

fn client_of_1_6(env: &Env) {
    run_client(env, 6, ATTACH, REG_MEM);
}

fn every_variant_works_at_every_version(env: &Env) {
    let (input, buffer) = (attach_params(env), pages(1));
    for minor in 2..=6 {
        for command in [ATTACH, ATTACH_R5] {
            let file = declare(minor);
            attach(command, &input).succeed(&file, if minor >= 4 { 24 } else { 16 });
            let outputs = [REG_MEM, REG_MEM_R4, REG_MEM_R1].map(|command| {
                let output = reg_mem(command, address(&buffer), PAGE).succeed(&file, 24);
                [0, 8, 16].map(|offset| output.get(offset, 8))
            });
            assert_eq!(outputs, [outputs[0]; 3]);
            assert_fields!(file.cache_stats().unwrap(), miss: 1, hit: 2);
        }
    }
}

fn last_declared_version_counts(env: &Env) {
    let input = attach_params(env);
    let downgraded = declare(6);
    downgraded.query_r2().unwrap();
    attach(ATTACH, &input).succeed(&downgraded, 16);

    let upgraded = declare(2);
    upgraded.negotiate().unwrap();
    assert_errno!(capability(1, 2).call(&upgraded, 0), EINVAL);
    let expected = open().attach(input).unwrap().max_fmr_size;
    assert_fields!(upgraded.attach(input).unwrap(), max_fmr_size: expected);
}

fn capability_and_query_agree(env: &Env) {
    let attached = Rank::attach(&env.ports[0], &env.new_job());
    for file in [&raw::File::open().unwrap(), &attached.file] {
        let new = capability(1, 6).succeed(file, 16);
        let old = Argument::new(QUERY_R2).succeed(file, 64);
        assert!((16..64).all(|offset| old.get(offset, 1) == 0));
        assert_eq!(old.get(0, 8), new.get(0, 8));
        assert_eq!(old.get(8, 8), new.get(8, 8));

        let bits = new.get(8, 8);
        assert_eq!(bits & 0xffff_fffe, 2, "EVICT, and at most USER_MR");
    }
}

fn capability_takes_any_version_from_1_3(_: &Env) {
    let file = raw::File::open().unwrap();
    for (major, minor) in [(0, 0), (0, 0xffff), (1, 0), (1, 2)] {
        assert_errno!(capability(major, minor).call(&file, 0), EINVAL);
    }
    for (major, minor) in [(1, 3), (1, 7), (2, 0), (0xffff, 0xffff)] {
        let answer = capability(major, minor).succeed(&file, 16);
        assert_eq!((answer.get(0, 2), answer.get(2, 2)), (1, 6));
    }
}

fn post(from: &End, to: &End) -> Argument {
    Argument::new(POST).set(&[
        (0, 8, from.conn.handle),
        (8, 8, from.mr.addr),
        (16, 8, from.mr.handle),
        (24, 8, from.mr.addr),
        (32, 8, from.mr.length),
        (40, 4, from.mr.access.into()),
        (44, 4, to.mr.rkey.into()),
        (48, 8, to.mr.iova),
        (56, 8, 33),
        (64, 8, 44),
        (72, 4, 55),
    ])
}

fn about_lane(command: u32, end: &End) -> Argument {
    Argument::new(command).set(&[(0, 8, end.conn.handle), (8, 1, 0)])
}

fn commands_keep_to_their_sizes(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let (file, mr) = (&client.file, &client.mr);

    let third = Rank::attach(&client.port, &client.config);
    let input = raw::create_params(&client.port, &client.peer);
    let route = input.ah.grh;
    let create = Argument::new(CONN_CREATE).bytes(0, &route.dgid).set(&[
        (16, 4, 0),
        (20, 1, route.sgid_index.into()),
        (21, 2, 255),
        (24, 2, 1),
        (26, 4, u32::from_le_bytes([0, 1, 0, 1]).into()),
        (30, 1, input.ah.port_num.into()),
        (32, 4, input.rem_addr.into()),
    ]);
    let created = create.succeed(&third.file, 16);
    assert_eq!(created.get(0, 8), 1);
    assert_errno!(Argument::new(CONN_CREATE).call(file, 0), EINVAL);
    assert_errno!(Argument::new(CONN_CONNECT).call(file, 0), EINVAL);

    let connected = Argument::new(CONN_CONNECTED).set(&[(0, 8, client.conn.handle)]);
    assert_eq!(connected.call(file, 0), Ok(1));
    let count = about_lane(CONN_GET_CONN_COUNT, client).succeed(file, 4);
    assert_eq!(count.get(0, 4), 1);

    let posted = post(client, server).succeed(file, 8);
    assert!(posted.get(0, 4) < 2 && posted.get(4, 4) == 1);
    assert_fields!(client.expect_sent(), wr_id: 44, len: 33);
    assert_fields!(server.expect_received(), immed: 55);

    let zero = |output: &Argument, holes: &[(u64, u64)]| {
        for &(offset, size) in holes {
            assert_eq!(output.get(offset, size), 0, "padding at {offset}");
        }
    };
    let stats = about_lane(CONN_GET_STATS, client).succeed(file, 312);
    zero(&stats, &[(2, 2), (140, 4), (228, 4), (304, 8)]);
    let stats = Argument::new(GET_CACHE_STATS).succeed(file, 112);
    zero(&stats, &[(36, 4), (60, 4), (104, 8)]);
    let stats = Argument::new(GET_EVENT_STATS).succeed(file, 48);
    assert_eq!((stats.get(16, 8), stats.get(40, 8)), (33, 0));

    let range = [
        (8, 8, mr.addr),
        (16, 8, mr.length),
        (24, 4, WRITABLE.into()),
    ];
    let dereg = Argument::new(DEREG_MEM).set(&range);
    dereg.set(&[(0, 8, mr.handle)]).succeed(file, 0);
    let evict = Argument::new(EVICT).set(&range).set(&[(0, 1, 1)]);
    let evicted = evict.succeed(file, 16);
    assert_eq!((evicted.get(0, 8), evicted.get(8, 8)), (mr.length, 1));
}

fn unreadable_arguments(env: &Env) {
    let (unattached, attached) = (open(), Rank::attach(&env.ports[0], &env.new_job()));
    let before = [CAPABILITY, QUERY_R2, ATTACH, ATTACH_R5];
    let memory = [REG_MEM, REG_MEM_R4, REG_MEM_R1, DEREG_MEM, EVICT];
    let connections = [CONN_CREATE, CONN_CONNECT, CONN_CONNECTED, POST];
    let counters = [
        CONN_GET_CONN_COUNT,
        CONN_GET_STATS,
        GET_CACHE_STATS,
        GET_EVENT_STATS,
    ];
    let after = [&memory[..], &connections, &counters].concat();
    for (file, commands) in [(&unattached, &before[..]), (&attached.file, &after)] {
        for &command in commands {
            let argument = Argument::new(command);
            argument.memory.write(0, &[0; PAGE as usize]);
            let last_byte_missing = argument.memory.at(PAGE - argument.size + 1);
            for pointer in [std::ptr::null_mut(), last_byte_missing] {
                // SAFETY: The argument is in our own mapping, or in none.
                let result = unsafe { file.ioctl(command, pointer) };
                assert_errno!(result, EFAULT, "{command:#x} at {pointer:?}");
            }
        }
    }
}

/// A call that cannot report what it made must not keep it. A write cannot be taken back.
fn unwritable_arguments(env: &Env) {
    let Pair { server, client } = &Pair::new(env);
    let refused = |argument: Argument, file: &raw::File| {
        let command = argument.command;
        assert_errno!(argument.read_only().call(file, 0), EFAULT, "{command:#x}");
    };
    let (file, input) = (open(), attach_params(env));
    refused(capability(1, 6), &file);
    refused(attach(ATTACH, &input), &file);
    file.attach(input).unwrap();

    let buffer = pages(1);
    refused(reg_mem(REG_MEM, address(&buffer), PAGE), &file);
    assert_fields!(file.cache_stats().unwrap(), inuse: 0);
    refused(about_lane(CONN_GET_CONN_COUNT, client), &client.file);
    refused(about_lane(CONN_GET_STATS, client), &client.file);

    let create = raw::create_params(&server.port, &server.peer);
    let argument = Argument::new(CONN_CREATE);
    let start = argument.memory.at(PAGE - argument.size);
    // SAFETY: This is the command's type, so it fits and is aligned.
    unsafe { start.cast::<rv_conn_create_params_in>().write(create) };
    refused(argument, &file);
    file.conn_create(create).unwrap();

    post(client, server).read_only().succeed(&client.file, 0);
    assert_fields!(client.expect_sent(), wr_id: 44);
}

fn unknown_commands(env: &Env) {
    let rank = Rank::attach(&env.ports[0], &env.new_job());
    let need_a_gpu_cache = [0xc020_1bf5, 0xc018_1bf5, 0x81b0_1bef];
    let other_size = GET_CACHE_STATS + (8 << 16);
    let other_type = GET_CACHE_STATS ^ 0x100;
    let other_direction = GET_CACHE_STATS | (1 << 30);
    let near_misses = [other_size, other_type, other_direction, 0];
    for command in need_a_gpu_cache.into_iter().chain(near_misses) {
        let result = Argument::new(command).call(&rank.file, 0);
        assert_errno!(result, EINVAL, "{command:#x}");
    }
}

fn only_ioctl_and_mmap_do_anything(_: &Env) {
    let file = open();
    assert_errno!(read(&file, &mut [0; 8]), EINVAL);
    assert_errno!(write(&file, &[0; 8]), EINVAL);
    assert_eq!(lseek(&file, 100, Whence::SeekSet), Ok(0));
}
