// SPDX-License-Identifier: GPL-2.0

//! One thread of an episode, and the steps that it can take.

use super::state::{ARENA_PAGES, FILES, Member, State};
use crate::{
    cases::prelude::*,
    fixture::{
        calls::{
            COMMANDS, Call, CallInputs, ERRORS, Field, GPU_COMMANDS, argument_size, isolated_pages,
        },
        fabric::REMOTE_WRITE,
        mapping::{Mapping, READ_WRITE},
    },
};
use fastrand::Rng;
use rv::Errno;
use std::{mem, os::fd::AsFd, sync::atomic::Ordering::Relaxed, thread, time::Duration};

const REGISTRATIONS: [u32; 3] = [RV_IOCTL_REG_MEM, RV_IOCTL_REG_MEM_R4, RV_IOCTL_REG_MEM_R1];

pub struct Caller<'a> {
    state: &'a State<'a>,
    rng: Rng,
    scratch: Mapping,
    /// A page for arguments that are cut short or read-only.
    ledge: Mapping,
    /// The file of the present step.
    number: usize,
}

impl<'a> Caller<'a> {
    pub fn new(state: &'a State<'a>, thread: u64, rng: Rng) -> Self {
        Self {
            state,
            rng,
            scratch: isolated_pages(1 + 2 * thread, 2),
            ledge: isolated_pages(2 + 2 * thread, 1),
            number: 0,
        }
    }

    /// Takes every file as far as valid calls can.
    pub fn connect_everything(&mut self) {
        for stage in [Self::attach, Self::connect] {
            for number in 0..FILES {
                self.number = number;
                stage(self, &self.state.member(number));
            }
        }
        let member = self.state.member(0);
        let handle = member.known().handles[0];
        wait_until("the connection", || {
            member.file.conn_connected(handle).unwrap()
        });
    }

    pub fn step(&mut self) {
        self.number = self.rng.usize(..FILES);
        let member = &self.state.member(self.number);
        match self.rng.u32(..200) {
            0..50 => self.call(member, RV_IOCTL_POST_RDMA_WR_IMMED, 10),
            50..65 => self.call(member, RV_IOCTL_POST_BATCH, 20),
            65..85 => self.call(member, RV_IOCTL_REG_MEM, 20),
            85..95 => self.call(member, RV_IOCTL_DEREG_MEM, 20),
            95..103 => {
                let command = self.rng.choice(GPU_COMMANDS).unwrap();
                self.call(member, command, 30);
            }
            103..145 => match self.rng.choice(COMMANDS).unwrap() {
                RV_IOCTL_CONN_RELEASE => self.call(member, RV_IOCTL_CONN_RELEASE, 90),
                command => self.call(member, command, 60),
            },
            145..165 => member.read_events(self.rng.usize(..20), self.state.tally),
            165..177 => self.change_memory(),
            177..183 => {
                let timeout = Duration::from_millis(self.rng.u64(..8));
                member.file.poll(Some(timeout)).unwrap();
            }
            183..187 => self.map_oddly(member),
            187..190 => self.misplace_argument(member),
            190..192 => self.unknown_command(member),
            192..196 => self.set_up_next_step(member),
            196 => drop(rv::status::Node::read(&member.file).unwrap()),
            197 if self.rng.bool() => self.corrupt_ring(member),
            198 => fork_and_exit(),
            _ => self.reopen(),
        }
    }

    fn attach(&mut self, member: &Member) {
        self.call(member, RV_IOCTL_CAPABILITY, 0);
        self.call(member, RV_IOCTL_ATTACH, 0);
        self.map_ring(member);
        self.call(member, RV_IOCTL_CONN_CREATE, 0);
    }

    fn connect(&mut self, member: &Member) {
        self.call(member, RV_IOCTL_CONN_CONNECT, 0);
        self.call(member, RV_IOCTL_REG_MEM, 0);
    }

    /// The way to a connected file, with the odd altered call.
    fn set_up_next_step(&mut self, member: &Member) {
        self.call(member, RV_IOCTL_CAPABILITY, 10);
        self.call(member, RV_IOCTL_ATTACH, 30);
        if self.rng.u8(..3) == 0 {
            self.map_oddly(member);
        }
        self.map_ring(member);
        self.call(member, RV_IOCTL_REG_MEM, 0);
        self.call(member, RV_IOCTL_CONN_CREATE, 20);
        self.call(member, RV_IOCTL_CONN_CONNECT, 20);
    }

    /// The old file closes when the last thread is done with it.
    fn reopen(&mut self) {
        let new = Member::open();
        if self.rng.bool() {
            self.attach(&new);
            self.connect(&new);
        }
        let old = mem::replace(&mut *self.state.files[self.number].lock().unwrap(), new);
        // Outside the lock, since closing can take seconds.
        drop(old);
    }

    /// Mostly the last of `items`, which is the likeliest to be valid.
    fn recent<T: Copy>(&mut self, items: &[T]) -> Option<T> {
        match self.rng.u8(..16) {
            0 => self.rng.choice(items).copied(),
            _ => items.last().copied(),
        }
    }

    /// Mostly one that writes can use, so that lanes are not always recovering.
    fn recent_mr(&mut self, mrs: &[Mr]) -> Option<Mr> {
        let usable = mrs
            .iter()
            .rposition(|mr| mr.access & !IBV_ACCESS_IS_GPU_ADDR == WRITABLE);
        let end = usable
            .filter(|_| self.rng.u8(..16) != 0)
            .map_or(mrs.len(), |at| at + 1);
        self.recent(&mrs[..end])
    }

    fn unregistered_range(&mut self) -> Mr {
        let offset = self.rng.u64(..ARENA_PAGES * PAGE);
        let most = self.rng.choice([64, 64, PAGE, 5 * PAGE]).unwrap();
        let access = match self.rng.u8(..12) {
            0 => IBV_ACCESS_KERNEL | self.rng.u32(..16),
            1 => IBV_ACCESS_KERNEL,
            2 => REMOTE_WRITE,
            _ => WRITABLE,
        };
        let (base, access) = match self.state.gpu.first() {
            Some(gpu) if self.rng.u8(..3) == 0 => (gpu.base, access | IBV_ACCESS_IS_GPU_ADDR),
            _ => (self.state.arena.addr, access),
        };
        let input = rv_mem_params_in {
            addr: base + offset,
            length: self.rng.u64(1..=most),
            access,
            ..Default::default()
        };
        Mr::new(&input, &Default::default())
    }

    fn valid_call(&mut self, member: &Member, command: u32) -> Call {
        let (state, side) = (self.state, self.number % 2);
        let fresh = self.unregistered_range();
        let (handle, mr) = {
            let known = member.known();
            (self.recent(&known.handles), self.recent_mr(&known.mrs))
        };
        let reuses_range = !REGISTRATIONS.contains(&command) || self.rng.u8(..4) == 0;

        let receiver = state.member(1 - side + 2 * self.rng.usize(..FILES / 2));
        let known = receiver.known();
        let theirs = self.recent_mr(&known.mrs).unwrap_or(fresh);
        let target = RemoteBuffer {
            address: theirs.iova,
            len: theirs.length,
            key: theirs.rkey,
            rank: known.attached.map_or(0, |(rank, _)| rank),
        };
        let with = CallInputs {
            port: &state.ports[side],
            peer: state.ports[1 - side].as_peer(),
            config: &state.config,
            handle: handle.unwrap_or(1),
            mr: mr.filter(|_| reuses_range).unwrap_or(fresh),
            user_pd: (state.pd.context().command_fd() as u32, state.pd.handle()),
            gpu: state.gpu.get(usize::from(self.rng.u8(..8) == 0)),
            target,
            scratch: &self.scratch,
        };
        Call::new(command, &with)
    }

    fn odd_value(&mut self, field: &Field, old: u64) -> u64 {
        let rng = &mut self.rng;
        match rng.u8(..8) {
            0 | 1 => rng.choice(field.extremes()).unwrap(),
            2 => rng.u64(..20),
            3 => old.wrapping_add_signed(rng.i64(-2..=2)),
            4 => old.wrapping_add_signed(rng.i64(-4..=4) * PAGE as i64),
            5 => old ^ (1 << rng.u32(..field.max().count_ones())),
            6 => old.wrapping_neg(),
            _ => rng.u64(..),
        }
    }

    /// Makes a call, which is altered `percent` times in a hundred.
    fn call(&mut self, member: &Member, command: u32, percent: u8) {
        let mut call = self.valid_call(member, command);
        if self.rng.u8(..100) < percent {
            for _ in 0..self.rng.choice([1, 1, 1, 2, 4]).unwrap() {
                if let Some(field) = self.rng.choice(&call.fields).copied() {
                    call.set(&field, self.odd_value(&field, call.get(&field)));
                }
            }
        }
        let (input, had_ring) = (call.clone(), member.known().ring.is_some());
        let result = call.issue(&member.file, &self.scratch);
        self.learn(member, had_ring, &input, &call, result);
        match result {
            Err(Errno::EAGAIN) => thread::sleep(Duration::from_millis(self.rng.u64(..10))),
            Err(Errno::EIO) if self.rng.u8(..4) == 0 => self.start_over(),
            _ => {}
        }
    }

    /// Replaces a connection that has failed, in every file.
    fn start_over(&mut self) {
        let present = self.number;
        for command in [
            RV_IOCTL_CONN_RELEASE,
            RV_IOCTL_CONN_CREATE,
            RV_IOCTL_CONN_CONNECT,
        ] {
            for number in 0..FILES {
                self.number = number;
                self.call(&self.state.member(number), command, 0);
            }
        }
        self.number = present;
    }

    fn learn(
        &self,
        member: &Member,
        had_ring: bool,
        input: &Call,
        output: &Call,
        result: raw::Result<u32>,
    ) {
        self.state.tally.count("calls", 1);
        let value = match result {
            Ok(value) => value,
            Err(errno) => {
                assert!(ERRORS.contains(&errno), "{errno} from {input:x?}");
                return assert_eq!(
                    output.bytes, input.bytes,
                    "a failed call wrote its argument"
                );
            }
        };
        self.state.tally.count("calls that succeeded", 1);
        let mut known = member.known();
        match input.command {
            RV_IOCTL_ATTACH | RV_IOCTL_ATTACH_R5 => {
                let rank = output.view::<rv_attach_params_out>().rv_index;
                let slots = input.view::<rv_attach_params_in>().cq_entries;
                assert_eq!(known.attached.replace((rank, slots)), None);
            }
            command if REGISTRATIONS.contains(&command) => {
                let mr = Mr::new(&input.view(), &output.view());
                assert_eq!(mr.iova, mr.addr);
                known.mrs.push(mr);
                let is_gpu = mr.access & IBV_ACCESS_IS_GPU_ADDR != 0;
                self.state.tally.count("GPU MRs", is_gpu.into());
            }
            RV_IOCTL_GPU_PIN_MMAP => self.state.tally.count("GPU mappings", 1),
            RV_IOCTL_CONN_CREATE => known.handles.push(output.view::<Conn>().handle),
            RV_IOCTL_CONN_CONNECT => {
                let life_time = input
                    .view::<rv_conn_connect_params_in>()
                    .path
                    .packet_life_time;
                self.state.is_patient.fetch_or(life_time > 17, Relaxed);
            }
            RV_IOCTL_POST_RDMA_WR_IMMED | RV_IOCTL_POST_BATCH => {
                known.accepted += u64::from(value.max(1));
                known.unaccountable |= !had_ring;
            }
            _ => {}
        }
    }

    fn any_command(&mut self) -> u32 {
        let all = [COMMANDS.as_slice(), &GPU_COMMANDS].concat();
        self.rng.choice(all).unwrap()
    }

    /// A call whose argument is read-only, or runs off the end of its page.
    fn misplace_argument(&mut self, member: &Member) {
        let command = self.any_command();
        let (call, size) = (self.valid_call(member, command), argument_size(command));
        let present = if self.rng.bool() {
            size
        } else {
            self.rng.usize(..size)
        };
        let offset = PAGE - present as u64;
        self.ledge.write(offset, &call.bytes[..present]);
        self.ledge.protect(0, PAGE, libc::PROT_READ);
        let had_ring = member.known().ring.is_some();
        let result = call.issue_at(&member.file, &self.scratch, self.ledge.addr + offset);
        self.ledge.protect(0, PAGE, READ_WRITE);
        self.learn(member, had_ring, &call, &call, result);
    }

    /// One of rv's commands with another direction, size or number.
    fn unknown_command(&mut self, member: &Member) {
        let bit = self
            .rng
            .choice(Vec::from_iter((0..8).chain(16..32)))
            .unwrap();
        let command = self.any_command() ^ (1 << bit);
        if !COMMANDS.contains(&command) && !GPU_COMMANDS.contains(&command) {
            // SAFETY: The scratch pages hold no Rust value.
            let result = unsafe { member.file.ioctl(command, self.scratch.at(0)) };
            assert_errno!(result, EINVAL, "{command:#x}");
        }
    }

    fn map_ring(&mut self, member: &Member) {
        let mut known = member.known();
        if let (Some((_, slots)), None) = (known.attached, &known.ring) {
            known.ring = raw::Ring::map(&member.file, slots).ok();
        }
    }

    fn map_oddly(&mut self, member: &Member) {
        let rng = &mut self.rng;
        let len = rng
            .choice([1, PAGE, 4 * PAGE, 200 * PAGE, 1 << 40])
            .unwrap();
        let offset = rng.choice([0, 0, 0, PAGE, 1 << 62]).unwrap();
        let sharing = rng.choice([libc::MAP_SHARED, libc::MAP_PRIVATE]).unwrap();
        let extra = rng
            .choice([0, libc::MAP_POPULATE, libc::MAP_LOCKED])
            .unwrap();
        let file = Some((member.file.as_fd(), offset));
        if let Ok(mapping) = Mapping::new(0, len, sharing | extra, file) {
            self.state.tally.count("odd mappings", 1);
            mapping.write(0, &[0xff]);
            let _ = mapping.advise(0, len, libc::MADV_DONTNEED);
            let _ = mapping.advise(0, len, libc::MADV_POPULATE_WRITE);
        }
    }

    fn corrupt_ring(&mut self, member: &Member) {
        let known = &mut *member.known();
        let Some(ring) = &known.ring else {
            return;
        };
        known.unaccountable = true;
        let len = self
            .rng
            .choice([4, 16, raw::Ring::size(ring.slots())])
            .unwrap();
        let mut junk = pattern(self.rng.u64(..), len);
        if self.rng.bool() {
            junk[..4].copy_from_slice(&self.rng.u32(..=ring.slots()).to_le_bytes());
        }
        // SAFETY: The junk is no longer than the ring, which only the holder of the lock reads.
        unsafe { ring.as_ptr().cast::<u8>().copy_from(junk.as_ptr(), len) };
    }

    fn change_memory(&mut self) {
        let first = self.rng.u64(..ARENA_PAGES);
        let pages = self.rng.u64(1..=4.min(ARENA_PAGES - first));
        let (arena, offset, len) = (&self.state.arena, first * PAGE, pages * PAGE);
        match self.rng.u8(..10) {
            0 => arena.protect(offset, len, libc::PROT_NONE),
            1 => arena.protect(offset, len, libc::PROT_READ),
            2 | 3 => arena.protect(offset, len, READ_WRITE),
            4..7 => arena.map_over(offset, len),
            _ => arena.advise(offset, len, libc::MADV_DONTNEED).unwrap(),
        }
    }
}

/// Makes every page copy-on-write, and has a child hold the files for a moment.
fn fork_and_exit() {
    // SAFETY: The child calls nothing but `_exit`.
    unsafe {
        match Errno::result(libc::fork()).unwrap() {
            0 => libc::_exit(0),
            child => libc::waitpid(child, std::ptr::null_mut(), 0),
        };
    }
}
