// SPDX-License-Identifier: GPL-2.0

//! Registrations in the caller's own verbs PD: what they allow, and what they outlive.

use super::{dead_keys::assert_dead, prelude::*};
use crate::fixture::{
    fabric::{Cache, Fabric, REMOTE_WRITE},
    system::{Footprint, KernelLog, pinned_bytes},
    user_mrs::{UserMrs, attach_user, new_pd, user_mr},
};
use rv::{Buffer, Errno, Port};
use std::{
    fs::File,
    mem,
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::{fs::OpenOptionsExt, net::UnixStream},
    },
    path::Path,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};
use verbs::{
    ProtectionDomain,
    sys::{ibv_dealloc_pd, ibv_reg_mr},
};

pub const TESTS: &[Test] = tests![
    carry_data_at_any_alignment,
    exceed_the_size_of_kernel_mrs,
    allow_only_what_was_asked,
    work_only_in_their_pd,
    share_a_file_with_kernel_mrs,
    descriptor_is_not_open,
    descriptor_is_not_a_command_file,
    handle_is_stale_or_not_a_pd,
    pd_is_on_another_device.group(Group::Disruptive),
    driver_input_is_zeros,
    pd_is_busy_until_eviction,
    pd_is_free_straight_after_close,
    freeing_the_pd_races_with_registration.campaign(),
    outlive_the_command_descriptor,
    exit_closes_in_either_order.group(Group::Disruptive),
    device_removal.group(Group::Disruptive),
    device_removal_releases_the_command_file.group(Group::Disruptive),
    uverbs_is_loaded_first.group(Group::Disruptive),
];

/// A USER-mode file, a PD with nothing in it, and a page.
struct Setup {
    file: raw::File,
    pd: ProtectionDomain,
    page: Buffer,
}

impl Setup {
    #[track_caller]
    fn new(env: &Env) -> Self {
        env.require(RV_CAP_USER_MR);
        Self::on(&env.ports[0])
    }

    #[track_caller]
    fn on(port: &Port) -> Self {
        Self {
            file: attach_user(port),
            pd: new_pd(port),
            page: pages(1),
        }
    }

    fn input(&self) -> rv_mem_params_in {
        whole(&self.pd, &self.page)
    }

    /// Registers the page, with a change to the input.
    fn register(&self, change: impl FnOnce(&mut rv_mem_params_in)) -> raw::Result<Mr> {
        let mut input = self.input();
        change(&mut input);
        reg_mem(&self.file, input)
    }

    /// After refusals: they left nothing behind, and the right input still works.
    #[track_caller]
    fn assert_unharmed(self) {
        assert_fields!(self.file.cache_stats().unwrap(), count: 0);
        self.register(|_| ()).unwrap();
        drop(self.file);
        assert!(try_dealloc(self.pd).is_ok());
    }
}

fn whole(pd: &ProtectionDomain, buffer: &Buffer) -> rv_mem_params_in {
    user_mr(pd, address(buffer), buffer.len() as u64, REMOTE_WRITE)
}

/// Gives the PD back if it is busy. It must have no clones.
#[track_caller]
pub fn try_dealloc(pd: ProtectionDomain) -> Result<(), ProtectionDomain> {
    // SAFETY: The PD lives, and is forgotten if this frees it.
    let status = unsafe { ibv_dealloc_pd(pd.as_ptr()) };
    if status != 0 {
        assert_eq!(Errno::from_raw(status), Errno::EBUSY);
        return Err(pd);
    }
    mem::forget(pd);
    Ok(())
}

/// Leaves an entry of each kind: idle, held, doomed, and dead but perhaps not yet released.
#[track_caller]
fn fill_cache(file: &raw::File, pd: &ProtectionDomain) -> [Buffer; 4] {
    let buffers = [(); 4].map(|()| pages(1));
    let [idle, _, _, dead] = buffers
        .each_ref()
        .map(|buffer| reg_mem(file, whole(pd, buffer)).unwrap());
    for mr in [idle, dead] {
        file.dereg_mem(mr.dereg_params()).unwrap();
    }
    buffers[2..].iter().for_each(|it| replace_pages(it, 0, 1));
    buffers
}

fn carry_data_at_any_alignment(env: &Env) {
    let fabric = UserMrs::new(env);
    let (cache, buffer) = (fabric.attach(), pages(3));
    let data = fill(&buffer, 1);
    let outer = cache.register(address(&buffer) + 77, 2 * PAGE).unwrap();
    assert_eq!(outer.iova, outer.addr);
    assert!(cache.send(&outer) == data[77..][..2 * PAGE as usize]);

    let inner = cache.register(address(&buffer) + PAGE + 1, 99).unwrap();
    assert_fields!(inner, iova: inner.addr, handle: outer.handle, rkey: outer.rkey);
    assert!(fabric.write_into(&inner, &pattern(2, 99)));
    assert_holds(&buffer, PAGE as usize + 1, &pattern(2, 99));
    assert_fields!(cache.file().cache_stats().unwrap(), miss: 1, hit: 1, cache_size: 3 * PAGE);
}

fn exceed_the_size_of_kernel_mrs(env: &Env) {
    let fabric = UserMrs::new(env);
    let attached = Rank::attach(&env.ports[0], &env.new_job()).attached;
    // Some devices allow kernel MRs that no cache of the default size holds.
    let len = attached.max_fmr_size.min(4 * MIB) + PAGE;
    let (cache, buffer) = (fabric.attach(), pages(len / PAGE));
    let mut mr = cache.register(address(&buffer), len).unwrap();
    mr.iova += len - 8;
    assert!(fabric.write_into(&mr, b"the end."));
    assert_holds(&buffer, len as usize - 8, b"the end.");
}

fn allow_only_what_was_asked(env: &Env) {
    const BIND_WINDOWS: u32 = 1 << 4;
    const ZERO_BASED: u32 = 1 << 5;
    const ON_DEMAND: u32 = 1 << 6;
    const RELAXED_ORDERING: u32 = 1 << 20;
    let fabric = UserMrs::new(env);
    let (cache, buffer) = (fabric.attach(), pages(1));
    let register = |access| cache.register_with(address(&buffer), PAGE, access);
    for access in [0, raw::ACCESS_LOCAL_WRITE] {
        assert_dead(&fabric, &register(access).unwrap(), &buffer);
    }
    let relaxed = register(REMOTE_WRITE | RELAXED_ORDERING).unwrap();
    assert!(fabric.write_into(&relaxed, b"x"));
    assert_errno!(register(raw::ACCESS_REMOTE_WRITE), EINVAL);
    for bit in [BIND_WINDOWS, ZERO_BASED, ON_DEMAND, 1 << 30] {
        assert_errno!(register(REMOTE_WRITE | bit), EINVAL, "{bit:#x}");
    }
    assert_errno!(cache.register(UNMAPPED, 1), EFAULT);
}

fn work_only_in_their_pd(env: &Env) {
    let first = UserMrs::new(env);
    let second = UserMrs::in_pd(first.pd.context().alloc_pd().unwrap(), &env.ports[0]);
    let file = attach_user(&env.ports[0]);
    let buffers = [pages(1), pages(1)];
    for ((own, other), buffer) in [(&first, &second), (&second, &first)].iter().zip(&buffers) {
        let mr = reg_mem(&file, whole(&own.pd, buffer)).unwrap();
        assert!(own.write_into(&mr, b"x"));
        assert_dead(*other, &mr, buffer);
    }
}

fn share_a_file_with_kernel_mrs(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let fabric = UserMrs::in_pd(new_pd(&env.ports[1]), &env.ports[1]);
    let Pair { server, client } = &Pair::new(env);
    let mr = reg_mem(&client.file, whole(&fabric.pd, &client.buffer)).unwrap();
    assert_fields!(client.cache_stats(), count: 2, hit: 0);
    assert!(fabric.write_into(&mr, b"user"));
    assert_holds(&client.buffer, 0, b"user");
    let post = client.write_params(client.conn, &mr, server.inbox(), 1);
    assert_errno!(client.file.post(post), EINVAL);
    client.send_checked(server, 2);

    let user_mode = attach_user(&env.ports[0]);
    assert_errno!(register(&user_mode, mr.addr, PAGE, WRITABLE), EINVAL);
}

/// Opens the node that is behind the PD's command descriptor again.
fn reopen(pd: &ProtectionDomain, flags: i32) -> File {
    let path = format!("/proc/self/fd/{}", pd.context().command_fd());
    let mut options = File::options();
    options.read(true).custom_flags(flags).open(path).unwrap()
}

fn descriptor_is_not_open(env: &Env) {
    let setup = Setup::new(env);
    let path_only = reopen(&setup.pd, libc::O_PATH);
    let closed = reopen(&setup.pd, 0).as_raw_fd();
    for fd in [closed, path_only.as_raw_fd(), RawFd::MAX, -1] {
        let result = setup.register(|input| input.cmd_fd_int = fd as u32);
        assert_errno!(result, EFAULT, "descriptor {fd}");
    }
    setup.assert_unharmed();
}

fn descriptor_is_not_a_command_file(env: &Env) {
    let setup = Setup::new(env);
    let paths = ["/dev/null", "/dev/ptmx", "/proc/self/status", "/"];
    let files = paths.map(|path| File::open(path).expect(path));
    let (socket, _) = UnixStream::pair().unwrap();
    let without_context = reopen(&setup.pd, 0);
    // SAFETY: The PD and its context live.
    let events = unsafe { (*(*setup.pd.as_ptr()).context).async_fd };
    let others = [
        ("a socket", socket.as_raw_fd()),
        ("/dev/rv", setup.file.as_fd().as_raw_fd()),
        ("the events of uverbs", events),
        ("uverbs without a context", without_context.as_raw_fd()),
    ];
    let files = paths.into_iter().zip(files.iter().map(File::as_raw_fd));
    for (what, fd) in files.chain(others) {
        let result = setup.register(|input| input.cmd_fd_int = fd as u32);
        assert_errno!(result, EINVAL, "{what}");
    }
    setup.assert_unharmed();
}

fn handle_is_stale_or_not_a_pd(env: &Env) {
    let setup = Setup::new(env);
    // Handles count up from 0 over all kinds of object.
    let fabric = UserMrs::in_pd(setup.pd.clone(), &env.ports[0]);
    let stale = setup.pd.context().alloc_pd().unwrap().handle();
    assert!(stale > 5, "two CQs, two QPs and an MR come before {stale}");
    let handles = (0..=stale + 1).chain([i32::MAX as u32, u32::MAX]);
    for handle in handles.filter(|&handle| handle != setup.pd.handle()) {
        let result = setup.register(|input| input.ibv_pd_handle = handle);
        assert_errno!(result, EINVAL, "handle {handle}");
    }
    // A lock left on any of them would keep it, and so the PD, from being destroyed.
    drop(fabric);
    setup.assert_unharmed();
}

fn pd_is_on_another_device(env: &Env) {
    let setup = Setup::new(env);
    let device = SpareDevice::add();
    let foreign = new_pd(&device.ports[0]);
    let input = whole(&foreign, &setup.page);
    assert_errno!(reg_mem(&setup.file, input), EINVAL);
    if !SpareDevice::removal_waits_for_verbs() {
        device.remove();
        assert_errno!(reg_mem(&setup.file, input), EINVAL);
    }
    setup.assert_unharmed();
}

fn driver_input_is_zeros(env: &Env) {
    let (setup, bytes) = (Setup::new(env), pages(2));
    let register =
        |addr: u64, len| setup.register(|input| (input.udata, input.ulen) = (addr as _, len));
    assert_errno!(register(UNMAPPED, 8), EFAULT);
    assert_errno!(register(address(&bytes), PAGE + 1), EINVAL);
    assert_errno!(register(address(&bytes), u64::MAX), EINVAL);
    bytes.write_at(7, &[1]);
    assert_errno!(register(address(&bytes), 8), EOPNOTSUPP);
    setup.assert_unharmed();
}

fn pd_is_busy_until_eviction(env: &Env) {
    let Setup { file, pd, page } = Setup::new(env);
    let mr = reg_mem(&file, whole(&pd, &page)).unwrap();
    let pd = try_dealloc(pd).expect_err("freed under a held entry");
    file.dereg_mem(mr.dereg_params()).unwrap();
    let pd = try_dealloc(pd).expect_err("freed under an idle entry");
    file.evict_range(mr.addr, PAGE).unwrap();
    assert!(try_dealloc(pd).is_ok());
}

fn pd_is_free_straight_after_close(env: &Env) {
    let context = Setup::new(env).pd.context().clone();
    for kernel_mode in [false, true].repeat(3) {
        let pd = context.alloc_pd().unwrap();
        let file = match kernel_mode {
            true => Rank::attach(&env.ports[0], &env.new_job()).file,
            false => attach_user(&env.ports[0]),
        };
        let _buffers = fill_cache(&file, &pd);
        drop(file);
        assert!(try_dealloc(pd).is_ok());
    }
}

/// One thread registers in a handle while another keeps freeing and reusing it.
fn freeing_the_pd_races_with_registration(env: &Env) {
    let setup = Setup::new(env);
    let new_pd = || setup.pd.context().alloc_pd().unwrap();
    let handle = new_pd().handle();
    let (registered, freed) = (&AtomicU32::new(0), &AtomicU32::new(0));
    for round in env.rounds(1) {
        let goal = 40 * (round as u32 + 1);
        let is_over = || registered.load(Relaxed) >= goal && freed.load(Relaxed) >= goal;
        thread::scope(|scope| {
            let registrar = scope.spawn(|| {
                while !is_over() {
                    match setup.register(|input| input.ibv_pd_handle = handle) {
                        Ok(mr) => {
                            setup.file.dereg_mem(mr.dereg_params()).unwrap();
                            setup.file.evict_range(mr.addr, PAGE).unwrap();
                            registered.fetch_add(1, Relaxed);
                        }
                        Err(errno) => assert_eq!(errno, Errno::EINVAL),
                    }
                    thread::yield_now();
                }
            });
            while !registrar.is_finished() {
                let mut pd = Some(new_pd());
                while let Some(busy) = pd.filter(|_| !registrar.is_finished()) {
                    thread::yield_now();
                    pd = try_dealloc(busy).err();
                }
                freed.fetch_add(1, Relaxed);
            }
        });
    }
    setup.assert_unharmed();
}

fn outlive_the_command_descriptor(env: &Env) {
    let start = pinned_bytes();
    let Setup { file, pd, page } = Setup::new(env);
    let (input, other_page) = (whole(&pd, &page), pages(1));
    let miss = whole(&pd, &other_page);
    let mr = reg_mem(&file, input).unwrap();
    // Left to the context, this MR shows for how long that lives.
    // SAFETY: The PD lives, and the device may only read the page.
    assert!(!unsafe { ibv_reg_mr(pd.as_ptr(), page.as_ptr().cast(), page.len(), 0) }.is_null());
    drop(pd);

    assert_errno!(reg_mem(&file, miss), EFAULT);
    assert_eq!(reg_mem(&file, input), Ok(mr));
    assert_eq!(pinned_bytes(), start + 2 * PAGE);
    drop(file);
    wait_until("the context to go", || pinned_bytes() == start);
}

fn exit_closes_in_either_order(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let footprint = Footprint::of_idle_host();
    let port = &env.ports[0];
    for rv_first in [true, false] {
        let child = Process::spawn(|parent| {
            let early = rv_first.then(|| attach_user(port));
            let pd = new_pd(port);
            let file = early.unwrap_or_else(|| attach_user(port));
            let lower = file.as_fd().as_raw_fd() < pd.context().command_fd();
            assert_eq!(lower, rv_first);
            let _buffers = fill_cache(&file, &pd);
            parent.barrier();
            parent.barrier();
        });
        child.channel.barrier();
        assert_ne!(Footprint::now(), footprint);
        child.kill();
        footprint.assert_restored();
    }
}

fn device_removal(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let footprint = Footprint::of_idle_host();
    let device = SpareDevice::add();
    // A later fork would invalidate the idle entries, and keep the verbs context open.
    let remover = Process::spawn(|parent| {
        parent.barrier();
        device.remove();
    });
    let setup = Setup::on(&device.ports[0]);
    let kernel_mode = Rank::attach(&device.ports[0], &env.new_job());
    let _buffers = [&setup.file, &kernel_mode.file].map(|file| fill_cache(file, &setup.pd));
    let miss = || {
        let mr = setup.register(|_| ())?;
        setup.file.dereg_mem(mr.dereg_params())?;
        setup.file.evict_range(mr.addr, PAGE)
    };
    let _idle = fill_cache(&setup.file, &setup.pd);
    remover.channel.barrier();
    let errno = wait_for("the removal", || (0..100).find_map(|_| miss().err()));
    assert_eq!(errno, Errno::ENXIO);
    if SpareDevice::removal_waits_for_verbs() {
        drop(setup.pd);
    }
    remover.join();
    assert_eq!(pinned_bytes(), 0);
    footprint.assert_restored();
}

/// For some drivers uverbs waits until that has happened.
fn device_removal_releases_the_command_file(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let device = SpareDevice::add();
    let Setup { file, pd, page } = Setup::on(&device.ports[0]);
    reg_mem(&file, whole(&pd, &page)).unwrap();
    drop(pd);
    device.remove();
    assert_eq!(pinned_bytes(), 0);
}

/// Otherwise uverbs would tear down PDs that have user MRs when their device is removed.
fn uverbs_is_loaded_first(env: &Env) {
    env.require(RV_CAP_USER_MR);
    let _module = Reloaded::with("");
    let register = || Setup::new(env).register(|_| ());
    // It cannot come second if it is built in, or if rv links to it, as on older kernels.
    let exists = |name| Path::new("/sys/module/ib_uverbs").join(name).exists();
    if exists("initstate") && !exists("holders/rv") {
        let mut log = KernelLog::follow();
        let unload = || wait_until("ib_uverbs to unload", || try_run("rmmod ib_uverbs").is_ok());
        unload();
        run("modprobe ib_uverbs");
        assert_errno!(register(), EOPNOTSUPP);
        assert!(log.lines().iter().any(|line| line.contains("reload rv")));
        run("rmmod rv");
        unload();
        run("modprobe rv");
        assert!(Path::new("/sys/module/ib_uverbs").exists());
    }
    register().unwrap();
}
