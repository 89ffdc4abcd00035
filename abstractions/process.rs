// SPDX-License-Identifier: GPL-2.0

//! Facts about the calling process, and charging memory to it later.

use super::bindings;
use kernel::{page::PAGE_SIZE, prelude::*};

/// The caller's real user ID in the initial user namespace.
pub(crate) fn uid() -> u32 {
    current!().uid().into_raw().val
}

/// The user who answers for the caller. Through user namespaces one user can have many IDs, so
/// this is whoever made the outermost that root did not make, and otherwise the [`uid`].
pub(crate) fn accountable_uid() -> u32 {
    // SAFETY: It only looks at the caller's credentials, which keep those namespaces alive.
    unsafe { bindings::accountable_uid() }
}

/// What `gettid` gives the caller.
pub(crate) fn thread_id() -> u32 {
    // SAFETY: There are no preconditions.
    unsafe { bindings::current_tid() as u32 }
}

/// The signal that the caller is exiting of, if it is.
pub(crate) fn fatal_signal() -> Option<u32> {
    // SAFETY: There are no preconditions.
    Some(unsafe { bindings::fatal_signal() }).filter(|signal| *signal != 0)
}

/// The path of the caller's cgroup from the root of its hierarchy, cut short and padded with NULs.
/// Under cgroup v1 it is that of the memory controller.
pub(crate) fn cgroup_path() -> [u8; 256] {
    let mut path = [0; 256];
    // SAFETY: The call writes at most that many bytes, which leaves the last one 0.
    unsafe { bindings::current_cgroup_path(path.as_mut_ptr().cast(), path.len() - 1) };
    path
}

/// What the caller's user namespace calls a [`uid`].
pub(crate) fn uid_for_caller(uid: u32) -> u32 {
    // SAFETY: Any number is allowed.
    unsafe { bindings::uid_for_current(uid) }
}

/// Whether the caller has `CAP_NET_ADMIN` in the initial user namespace.
pub(crate) fn is_network_admin() -> bool {
    // SAFETY: There are no preconditions.
    unsafe { bindings::is_network_admin() }
}

/// Who a process was at one time. It may have exited since. Dropping never sleeps.
///
/// # Invariants
///
/// `pid` owns a reference.
pub(crate) struct Identity {
    pid: *mut bindings::pid,
    uid: u32,
    name: [u8; 16],
}

// SAFETY: A `struct pid` may be read and released on any thread.
unsafe impl Send for Identity {}
// SAFETY: As above.
unsafe impl Sync for Identity {}

impl Identity {
    /// The calling process.
    pub(crate) fn current() -> Self {
        let mut name = [0; 16];
        // SAFETY: `name` is the array that the first call fills. Both only look at the caller.
        let pid = unsafe {
            bindings::get_process_comm(&raw mut name);
            bindings::get_current_tgid()
        };
        // INVARIANT: The helper has taken a reference.
        Self {
            pid,
            uid: uid(),
            name,
        }
    }

    /// Its [`uid`].
    pub(crate) fn uid(&self) -> u32 {
        self.uid
    }

    /// Its name, padded with NULs.
    pub(crate) fn name(&self) -> [u8; 16] {
        self.name
    }

    /// Its number in the caller's PID namespace, or 0 if it has none there.
    pub(crate) fn pid_for_caller(&self) -> u32 {
        // SAFETY: By the invariant `pid` is alive.
        unsafe { bindings::pid_vnr(self.pid) as u32 }
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        // SAFETY: By the invariant the reference is ours.
        unsafe { bindings::put_pid(self.pid) };
    }
}

/// Names a network namespace. No other one ever gets the same name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NetNamespace(pub(super) u64);

impl NetNamespace {
    /// The caller's network namespace.
    pub(crate) fn current() -> Self {
        // SAFETY: Only a task itself can leave its namespace.
        Self(unsafe { bindings::net_cookie(bindings::current_net()) })
    }
}

/// The NUMA node that the caller is running on.
pub(crate) fn numa_node() -> i32 {
    // SAFETY: There are no preconditions.
    unsafe { bindings::numa_node_id() }
}

/// The machine's memory, in bytes.
pub(crate) fn total_memory() -> usize {
    // SAFETY: There are no preconditions.
    unsafe { bindings::totalram_pages() }.saturating_mul(PAGE_SIZE)
}

/// Runs `work` with every signal blocked that a process can catch. They are delivered afterwards.
pub(super) fn with_signals_blocked<R>(work: impl FnOnce() -> R) -> R {
    let mut before = bindings::sigset_t::default();
    // SAFETY: `before` is writable.
    unsafe { bindings::block_signals(&mut before) };
    let result = work();
    // SAFETY: `before` is readable.
    unsafe { bindings::restore_signals(&mut before) };
    result
}

/// A memory cgroup. Dropping never sleeps.
///
/// # Invariants
///
/// The pointer is null, or owns a reference.
pub(crate) struct MemoryCgroup(*mut bindings::mem_cgroup);

// SAFETY: A cgroup may be used and released on any thread.
unsafe impl Send for MemoryCgroup {}
// SAFETY: As above.
unsafe impl Sync for MemoryCgroup {}

impl MemoryCgroup {
    /// The caller's cgroup.
    pub(crate) fn current() -> Self {
        // SAFETY: There are no preconditions.
        // INVARIANT: It returns a reference, or null if there are no memory cgroups.
        Self(unsafe { bindings::get_current_memcg() })
    }

    /// Charges the accounted allocations of `work` to this cgroup.
    ///
    /// The setting is per task or, while softirqs are served, per CPU.
    pub(crate) fn charge<R>(&self, work: impl FnOnce() -> R) -> R {
        // SAFETY: By the invariant the cgroup is alive until the setting is undone below.
        let previous = unsafe { bindings::set_active_memcg(self.0) };
        let result = work();
        // SAFETY: Whoever set `previous` is further up this stack, and keeps it alive.
        unsafe { bindings::set_active_memcg(previous) };
        result
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        // SAFETY: By the invariant the reference is ours. Null is allowed.
        unsafe { bindings::mem_cgroup_put(self.0) };
    }
}
