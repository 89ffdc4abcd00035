// SPDX-License-Identifier: GPL-2.0

//! No call waits for work that is not its own.
//!
//! The other work is held up for as long as the test runs, or counted, so nothing here is timed.

use super::prelude::*;
use crate::fixture::{
    fabric::{Cache, Fabric, REMOTE_WRITE, fabric_tests},
    mapping::Mapping,
    system::{Footprint, Setting, pinned_bytes},
    user_mrs::{UserMrs, attach_user, new_pd},
    userfault::Userfault,
};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    sys::signal::{SigHandler, Signal, signal},
    unistd::Pid,
};
use std::{
    cell::Cell,
    fs, ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::Instant,
};

fabric_tests![
    evicting_a_range_releases_its_dead_entries,
    change_elsewhere_delays_nothing.group(Group::Disruptive),
    change_that_began_before_a_miss_is_not_lost.group(Group::Disruptive),
    page_fault_delays_no_other_call.group(Group::Disruptive),
    page_replaced_during_a_miss_is_not_cached.group(Group::Disruptive),
];

pub const TESTS: &[Test] = tests![
    dead_entries_delay_no_miss_or_eviction.group(Group::Disruptive),
    removal_passes_a_fault_of_a_kernel_mr.group(Group::Disruptive),
    removal_passes_a_fault_of_a_user_mr.group(Group::Disruptive),
    removal_passes_a_second_fault_of_a_user_mr.group(Group::Disruptive),
    removal_passes_a_fault_on_driver_input.group(Group::Disruptive),
    removal_passes_a_fault_on_the_output_of_attach.group(Group::Disruptive),
    attach_ends_under_a_fast_timer,
];

/// Memory with an idle entry for each page.
fn cached_pages(cache: &impl Cache, count: u64) -> Mapping {
    let memory = Mapping::private(count);
    for page in 0..count {
        cache.deregister(&cache.register(memory.addr + page * PAGE, PAGE).unwrap());
    }
    memory
}

/// Runs `work` so that the module's work items get a CPU only while it sleeps.
fn ahead_of_work_items<T>(work: impl FnOnce() -> T) -> T {
    let schedule = |policy, sched_priority| {
        // SAFETY: The call only reads its argument.
        let status =
            unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) };
        assert_eq!(status, 0);
    };
    let _first_cpu = Setting::new("/sys/devices/virtual/workqueue/cpumask", "1");
    let mut cpus = CpuSet::new();
    cpus.set(0).unwrap();
    sched_setaffinity(Pid::from_raw(0), &cpus).unwrap();
    schedule(libc::SCHED_FIFO, 1);
    let result = work();
    schedule(libc::SCHED_OTHER, 0);
    result
}

/// With user MRs, since the miss of a kernel MR sleeps for the device.
fn dead_entries_delay_no_miss_or_eviction(env: &Env) {
    const DEAD: u64 = 200;
    let fabric = UserMrs::new(env);
    let (cache, buffer) = (fabric.attach(), pages(3));
    let (file, start) = (cache.file(), pinned_bytes());
    let releases_few = |unmaps| {
        let memory = cached_pages(&cache, DEAD);
        let pinned = ahead_of_work_items(|| {
            match unmaps {
                true => memory.map_over(0, memory.len),
                false => memory.advise(0, memory.len, libc::MADV_DONTNEED).unwrap(),
            }
            let register = |page| cache.register(address(&buffer) + page * PAGE, PAGE);
            let mrs = [0, 1, 2].map(|page| register(page).unwrap());
            mrs.iter().for_each(|mr| cache.deregister(mr));
            file.evict_exact(mrs[0].addr, PAGE, mrs[0].access).unwrap();
            file.evict_range(mrs[1].addr, PAGE).unwrap();
            file.evict_amount(0, 1).unwrap();
            pinned_bytes()
        });
        let left = (pinned - start) / PAGE;
        println!("{left} of {DEAD} entries were left");
        file.evict_range(address(&buffer), 3 * PAGE).unwrap();
        wait_until("the rest to be released", || pinned_bytes() == start);
        left >= DEAD - 10
    };
    // Once in a second the scheduler lets ordinary tasks in all the same.
    for unmaps in [true, false] {
        assert!((0..3).any(|_| releases_few(unmaps)));
    }
}

/// A program frees its buffers, evicts, and expects to be able to free its PD.
fn evicting_a_range_releases_its_dead_entries<F: Fabric>(env: &Env) {
    const DEAD: u64 = 100;
    let fabric = F::new(env);
    let (cache, start) = (fabric.attach(), pinned_bytes());
    let addr = cached_pages(&cache, DEAD).addr;
    assert_fields!(cache.file().evict_range(addr, DEAD * PAGE).unwrap(), count: 0);
    assert_eq!(pinned_bytes(), start);
    drop(cached_pages(&cache, DEAD));
    assert_errno!(cache.file().evict_amount(u64::MAX, 0), ENOENT);
    assert_eq!(pinned_bytes(), start);
}

/// A page whose change can be held up, after rv has heard of it and before it is made.
struct StalledPage {
    /// The page is in the middle. The others keep its area, which a change locks, to itself.
    memory: Mapping,
    _module: TestModule,
}

impl StalledPage {
    const STATE: &str = "/sys/module/rv_stall_change/parameters/state";

    /// Notifiers are called newest first, so this has to come before the first ATTACH.
    fn new() -> Self {
        let memory = Mapping::private(3);
        for offset in [0, 2 * PAGE] {
            memory.protect(offset, PAGE, libc::PROT_NONE);
        }
        memory.write(PAGE, b"old");
        let parameters = format!("pid={} address={}", std::process::id(), memory.addr + PAGE);
        Self {
            _module: TestModule::load("rv_stall_change", &parameters),
            memory,
        }
    }

    /// Runs `work` in the middle of an `MADV_DONTNEED` of the page.
    #[track_caller]
    fn discard_around(&self, work: impl FnOnce()) {
        let is_stalled = || fs::read_to_string(Self::STATE).unwrap() == "2\n";
        fs::write(Self::STATE, "1").unwrap();
        thread::scope(|scope| {
            scope.spawn(|| self.memory.advise(PAGE, PAGE, libc::MADV_DONTNEED).unwrap());
            wait_until("the change to stall", is_stalled);
            work();
            assert!(is_stalled(), "a call waited for the change");
            fs::write(Self::STATE, "0").unwrap();
        });
    }
}

fn change_elsewhere_delays_nothing<F: Fabric>(env: &Env) {
    let (elsewhere, buffer) = (StalledPage::new(), pages(1));
    let fabric = F::new(env);
    let (cache, other) = (fabric.attach(), fabric.attach());
    let register = || cache.register(address(&buffer), PAGE).unwrap();
    let (data, mut first) = (fill(&buffer, 1), None);
    elsewhere.discard_around(|| {
        let mr = *first.insert(register());
        assert!(cache.send(&mr) == data);
        assert_eq!(register(), mr, "the entry gives no hits");
        drop(other);
    });
    assert_eq!(Some(register()), first, "the entry was lost");
}

fn change_that_began_before_a_miss_is_not_lost<F: Fabric>(env: &Env) {
    let page = StalledPage::new();
    let fabric = F::new(env);
    let (cache, start) = (fabric.attach(), pinned_bytes());
    let register = || cache.register(page.memory.addr + PAGE, 3).unwrap();
    page.discard_around(|| {
        for _miss_and_hit in 0..2 {
            let mr = register();
            assert_eq!(cache.send(&mr), b"old");
            cache.deregister(&mr);
        }
    });
    wait_until("the old page to be unpinned", || pinned_bytes() == start);
    page.memory.write(PAGE, b"new");
    assert_eq!(cache.send(&register()), b"new");
}

/// Runs `work` while `call` sits in a fault of `userfault`, and gives the result of `call`.
fn during_fault<T: Send>(
    userfault: Userfault,
    call: impl FnOnce() -> T + Send,
    work: impl FnOnce(&Userfault),
) -> T {
    thread::scope(|scope| {
        let caller = scope.spawn(call);
        userfault.next_fault();
        work(&userfault);
        drop(userfault);
        caller.join().unwrap()
    })
}

fn page_fault_delays_no_other_call<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let (cache, other) = (fabric.attach(), fabric.attach());
    let (slow, buffer) = (Mapping::private(1), pages(1));
    let register_slowly = || cache.register(slow.addr, PAGE);
    let mr = during_fault(Userfault::on_missing(&slow), register_slowly, |userfault| {
        cache.deregister(&cache.register(address(&buffer), PAGE).unwrap());
        assert_fields!(cache.file().evict_amount(0, 1).unwrap(), count: 1);
        other.register(address(&buffer), PAGE).unwrap();
        drop((other, fabric.attach()));
        userfault.supply(slow.addr, &pattern(1, PAGE as usize));
    });
    assert!(cache.send(&mr.unwrap()) == pattern(1, PAGE as usize));
}

fn page_replaced_during_a_miss_is_not_cached<F: Fabric>(env: &Env) {
    let fabric = F::new(env);
    let (cache, memory) = (fabric.attach(), Mapping::private(2));
    memory.write(0, b"old");
    let register = || cache.register(memory.addr, memory.len).unwrap();
    during_fault(Userfault::on_missing(&memory), register, |_| {
        memory.advise(0, PAGE, libc::MADV_DONTNEED).unwrap();
    });
    let data = memory.fill(1, memory.len);
    assert!(cache.send(&register()) == data, "stale pages were sent");
}

/// Removes a device while `call` sits in a fault that `userfault` catches. `meanwhile` comes first.
fn remove_during_fault(
    device: &SpareDevice,
    userfault: Userfault,
    call: impl FnOnce() -> raw::Result<Mr> + Send,
    meanwhile: impl FnOnce(&Userfault),
) {
    let result = during_fault(userfault, call, |userfault| {
        meanwhile(userfault);
        device.remove();
    });
    assert_errno!(result, ENXIO);
    assert_eq!(pinned_bytes(), 0);
}

fn removal_passes_a_fault_of_a_kernel_mr(env: &Env) {
    let footprint = Footprint::of_idle_host();
    let (device, slow) = (SpareDevice::add(), Mapping::private(1));
    let rank = Rank::attach(&device.ports[0], &env.new_job());
    let call = || register(&rank.file, slow.addr, PAGE, WRITABLE);
    remove_during_fault(&device, Userfault::on_missing(&slow), call, |_| ());
    footprint.assert_restored();
}

/// The same for a user MR of `slow`, with zeros for the driver at `driver_input`.
fn remove_during_user_mr(
    env: &Env,
    slow: &Mapping,
    driver_input: u64,
    meanwhile: impl FnOnce(&Userfault),
) {
    env.require(RV_CAP_USER_MR);
    let (footprint, device) = (Footprint::of_idle_host(), SpareDevice::add());
    let (file, pd) = (attach_user(&device.ports[0]), new_pd(&device.ports[0]));
    let (cmd_fd_int, ibv_pd_handle) = (pd.context().command_fd() as u32, pd.handle());
    let call = || {
        let input = rv_mem_params_in {
            cmd_fd_int,
            ibv_pd_handle,
            addr: slow.addr,
            length: slow.len,
            access: REMOTE_WRITE,
            udata: driver_input as _,
            ulen: 8,
            ..Default::default()
        };
        reg_mem(&file, input)
    };
    let pd = Cell::new(Some(pd));
    remove_during_fault(&device, Userfault::on_missing(slow), call, |userfault| {
        meanwhile(userfault);
        if SpareDevice::removal_waits_for_verbs() {
            pd.take();
        }
    });
    drop(pd);
    footprint.assert_restored();
}

fn removal_passes_a_fault_of_a_user_mr(env: &Env) {
    remove_during_user_mr(env, &Mapping::private(1), address(&pages(1)), |_| ());
}

/// The first page is gone again by the time that the second is there.
fn removal_passes_a_second_fault_of_a_user_mr(env: &Env) {
    let slow = Mapping::private(2);
    slow.write(0, b"x");
    let meanwhile = |userfault: &Userfault| {
        slow.advise(0, PAGE, libc::MADV_DONTNEED).unwrap();
        userfault.supply(slow.addr + PAGE, &[0; PAGE as usize]);
        assert_eq!(userfault.next_fault(), slow.addr);
    };
    remove_during_user_mr(env, &slow, address(&pages(1)), meanwhile);
}

fn removal_passes_a_fault_on_driver_input(env: &Env) {
    let slow = Mapping::private(1);
    remove_during_user_mr(env, &slow, slow.addr, |_| ());
}

fn removal_passes_a_fault_on_the_output_of_attach(env: &Env) {
    let footprint = Footprint::of_idle_host();
    let (device, file, argument) = (SpareDevice::add(), open(), Mapping::private(1));
    let input = raw::attach_params(&device.ports[0], &env.new_job()).unwrap();
    // SAFETY: The page is ours, and large enough.
    unsafe { ptr::write(argument.at(0).cast(), input) };
    let userfault = Userfault::on_write(&argument);
    userfault.write_protect(true);
    // SAFETY: The argument has the command's type, and holds no address.
    let attach = || unsafe { file.ioctl(RV_IOCTL_ATTACH, argument.at(0)) };
    during_fault(userfault, attach, |_| device.remove()).unwrap();
    assert_errno!(file.evict_amount(0, 1), ENXIO);
    footprint.assert_restored();
}

/// Following an address space takes a lock for each of its areas, and a signal undoes that.
fn attach_ends_under_a_fast_timer(env: &Env) {
    const AREAS: u64 = 8000;
    const MOST_SIGNALS: u32 = 100;
    static SIGNALS: AtomicU32 = AtomicU32::new(0);
    static PERIOD_MICROS: AtomicU32 = AtomicU32::new(0);

    fn signal_after(microseconds: u32) {
        // SAFETY: Zeros are a timer that is off, and the call only reads it.
        unsafe {
            let mut timer: libc::itimerval = std::mem::zeroed();
            timer.it_value.tv_usec = microseconds.into();
            libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut());
        }
    }

    /// Each signal asks for the next, so that the process has some time of its own on any host.
    extern "C" fn on_signal(_: i32) {
        if SIGNALS.fetch_add(1, Relaxed) < MOST_SIGNALS {
            signal_after(PERIOD_MICROS.load(Relaxed));
        }
    }

    let (memory, start) = (Mapping::private(AREAS), Instant::now());
    for page in (0..AREAS).step_by(2) {
        memory.protect(page * PAGE, PAGE, libc::PROT_READ);
    }
    // On any host that is far more than a signal takes, and far less than locking every area.
    let period = start.elapsed().as_micros() / 200;
    PERIOD_MICROS.store(period.clamp(1, 999_999) as u32, Relaxed);
    let (file, params) = (open(), attach_params(env));
    // SAFETY: The handler makes one system call.
    unsafe { signal(Signal::SIGALRM, SigHandler::Handler(on_signal)) }.unwrap();
    signal_after(PERIOD_MICROS.load(Relaxed));
    file.attach(params).unwrap();
    let signals = SIGNALS.swap(MOST_SIGNALS, Relaxed);
    signal_after(0);
    assert!(signals < MOST_SIGNALS, "it ended only with the timer");
}
