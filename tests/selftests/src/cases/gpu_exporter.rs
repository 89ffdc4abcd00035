// SPDX-License-Identifier: GPL-2.0

//! Exporters that refuse, have fences and revoke, as those of GPUs do.

use super::prelude::*;
use crate::fixture::{
    exporter::Exporter,
    fabric::{Fabric, KernelMrs},
    gpu::*,
    user_mrs::UserMrs,
};
use rv::Errno;
use std::{
    fs,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

pub const TESTS: &[Test] = tests![
    mrs_of_one_buffer_share_a_pin.group(Group::Disruptive),
    refusals_leave_nothing.group(Group::Disruptive),
    registration_waits_for_fences.group(Group::Disruptive),
    device_removal_does_not.group(Group::Disruptive),
    revocation_kills_every_key.group(Group::Disruptive),
    revocation_under_traffic.group(Group::Disruptive).campaign(),
    revocation_races_with_the_cache
        .group(Group::Disruptive)
        .campaign(),
];

#[track_caller]
fn assert_poisoned(buffer: &Allocation) {
    buffer.assert_holds(0, &vec![Exporter::POISON; buffer.len as usize]);
}

fn mrs_of_one_buffer_share_a_pin(env: &Env) {
    let exporter = Exporter::load();
    let fabric = KernelMrs(gpu_pair(&env.ports, &env.new_job()));
    let (file, buffer) = (&fabric.0.server.file, exporter.allocate(8));
    let mrs = [0, 4].map(|page| reg_mem(file, buffer.kernel_mr(page * PAGE, 4 * PAGE)).unwrap());
    assert_eq!(exporter.in_use(), [1, 1, 1]);
    // Only a device that does DMA can reach a GPU's memory where it is.
    let profile = fs::read_to_string("/sys/module/rdma_rxe/parameters/profile");
    let does_dma = profile.is_ok_and(|name| ["irdma", "mlx5"].contains(&name.trim()));
    assert!(!does_dma || exporter.get("peer2peer") == 1);

    for (mr, left) in mrs.into_iter().zip([1, 0]) {
        let data = pattern(mr.addr, mr.length as usize);
        assert!(fabric.write_into(&mr, &data));
        buffer.assert_holds(mr.addr - buffer.base, &data);
        file.dereg_mem(mr.dereg_params()).unwrap();
        file.gpu_evict_amount(0, 1).unwrap();
        assert_eq!(exporter.in_use(), [left; 3]);
    }
}

fn refusals_leave_nothing(env: &Env) {
    let exporter = Exporter::load();
    let (file, buffer) = (gpu_file(env, 0), exporter.allocate(4));
    for (parameter, value, expected) in [
        ("attach_error", libc::EOPNOTSUPP, Errno::EINVAL),
        ("attach_error", libc::ENOMEM, Errno::ENOMEM),
        ("pin_error", libc::EBUSY, Errno::EBUSY),
        ("map_error", libc::EIO, Errno::EFAULT),
        ("misalign", 64, Errno::EFAULT),
    ] {
        let _fault = exporter.set(parameter, value);
        let result = reg_mem(&file, buffer.kernel_mr(0, PAGE));
        assert_eq!(result, Err(expected), "{parameter}");
        assert_eq!((exporter.in_use(), buffer.other_references()), ([0; 3], 0));
    }
    let fault = exporter.set("mmap_error", libc::EPERM);
    assert_errno!(file.gpu_pin_mmap(buffer.mapping()), EPERM);
    drop(fault);
    assert_fields!(gpu_stats(&file), failed_pin: 5, failed_mmap: 1, failed_reg: 0, count: 0);

    buffer.map(&file);
    assert_eq!(exporter.in_use(), [0; 3], "a mapping pins nothing");
    buffer.register(&file).unwrap();
}

fn registration_waits_for_fences(env: &Env) {
    extern "C" fn ignore(_: i32) {}

    let exporter = Exporter::load();
    let (file, buffer, has_moved) = (
        gpu_file(env, 0),
        exporter.allocate(1),
        AtomicBool::new(false),
    );
    exporter.begin_move(&buffer);
    let (sleeper, host) = (AtomicU32::new(0), pages(1));
    let wait = || {
        sleeper.store(nix::unistd::gettid().as_raw() as u32, Relaxed);
        buffer.register(&file).map(|_| has_moved.load(Relaxed))
    };
    let waited = wake(wait, || {
        wait_until("the pin", || exporter.in_use() == [1; 3]);
        register(&file, address(&host), PAGE, WRITABLE).unwrap();
        // A signal whose handler asks for no restart does not fail the call.
        // SAFETY: The handler does nothing, and the thread is ours.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as usize;
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
            let thread = sleeper.load(Relaxed);
            libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1);
        }
        thread::sleep(Duration::from_millis(500));
        has_moved.store(true, Relaxed);
        exporter.end_move(&buffer);
    });
    assert_eq!(waited, Ok(true));
    assert_fields!(gpu_stats(&file), miss: 1, failed_pin: 0);
}

fn device_removal_does_not(env: &Env) {
    let (exporter, spare) = (Exporter::load(), SpareDevice::add());
    let file = attach_gpu(&spare.ports[0], &env.new_job(), RV_RDMA_MODE_KERNEL, 0);
    let buffer = exporter.allocate(1);
    exporter.begin_move(&buffer);
    let remove = || {
        wait_until("the pin", || exporter.in_use() == [1; 3]);
        spare.remove();
    };
    assert_errno!(wake(|| buffer.register(&file), remove), ENXIO);
    assert_eq!(exporter.in_use(), [0; 3]);
}

fn revocation_kills_every_key(env: &Env) {
    let exporter = Exporter::load();
    let (kernel, user) = (
        KernelMrs(gpu_pair(&env.ports, &env.new_job())),
        UserMrs::new(env),
    );
    let Pair { server, client } = &kernel.0;
    let (file, buffer, bystander) = (&server.file, exporter.allocate(4), exporter.allocate(1));
    let idle = reg_mem(file, buffer.kernel_mr(0, PAGE)).unwrap();
    server.deregister(&idle);
    let held = buffer.register(file).unwrap();
    let in_user_pd = reg_mem(file, buffer.user_mr(&user.pd)).unwrap();
    let unaffected = bystander.register(file).unwrap();
    let works = |data| {
        let kernel_mrs = [idle, held].map(|mr| kernel.write_into(&mr, data));
        (kernel_mrs, user.write_into(&in_user_pd, data))
    };
    assert_eq!(works(&[1; 64]), ([true; 2], true));

    exporter.revoke(&buffer);
    assert_eq!(works(&[2; 64]), ([false; 2], false));
    assert_poisoned(&buffer);
    assert!(kernel.write_into(&unaffected, &[3; 64]));
    assert_fields!(gpu_stats(file), remove_reg: 1, inval_mr: 2, count: 3);
    let write = server.write_params(server.conn, &held, client.inbox(), 0);
    assert_errno!(file.post(write), EINVAL);
    assert_errno!(buffer.register(file), ENODEV);

    for mr in [held, in_user_pd] {
        server.deregister(&mr);
    }
    wait_until("the release", || buffer.other_references() == 0);
    assert_eq!(exporter.in_use(), [1; 3]);
}

/// Writes go into the buffer in some rounds, and come from it in the others. Some wait for a QP.
fn revocation_under_traffic(env: &Env) {
    const PAGES: u64 = 32;
    let exporter = Exporter::load();
    let config = Config {
        lanes: 4,
        queue_depth: 128,
        ring_slots: 1024,
        ..env.new_job()
    };
    let pair = gpu_pair(&env.ports, &config);
    let Pair { server, client } = &pair;
    let host = pages(PAGES);
    let host_mrs = [server, client].map(|end| end.register(&host));
    for round in env.rounds(4) {
        let (buffer, is_source) = (exporter.allocate(PAGES), round % 2 == 1);
        buffer.view.write(0, &vec![1; buffer.len as usize]);
        host.write_at(0, &vec![2; host.len()]);
        let owner = if is_source { client } else { server };
        let mr = buffer.register(&owner.file).unwrap();
        let write = match is_source {
            true => client.write_params(client.conn, &mr, server.target(&host_mrs[0]), 0),
            false => client.write_params(client.conn, &host_mrs[1], server.target(&mr), 0),
        };
        let arrived = AtomicU32::new(0);
        thread::scope(|scope| {
            scope.spawn(|| {
                wait_until("traffic", || arrived.load(Relaxed) >= 2);
                exporter.revoke(&buffer);
            });
            let (mut in_flight, mut is_over) = (0, false);
            while !is_over || in_flight != 0 {
                while !is_over && in_flight < 96 {
                    match client.file.post(write) {
                        Ok(_) => in_flight += 1,
                        Err(Errno::EAGAIN) if in_flight == 0 => thread::yield_now(),
                        Err(Errno::EAGAIN) => break,
                        Err(Errno::EINVAL) if is_source => is_over = true,
                        Err(errno) => panic!("{errno}"),
                    }
                }
                if in_flight != 0 {
                    is_over |= client.next_event().status != 0;
                    in_flight -= 1;
                }
                while server.try_event().is_some() {
                    arrived.fetch_add(1, Relaxed);
                }
            }
        });
        assert_poisoned(&buffer);
        assert!(!host.to_vec().contains(&Exporter::POISON), "it was read");
        owner.deregister(&mr);
        wait_until("the release", || buffer.other_references() == 0);
    }
    // The lanes that failed come back for other memory.
    for _ in 0..client.config.lanes {
        wait_until("a write to arrive", || {
            client.post(client.write(server.inbox(), 8, 0));
            client.next_event().status == 0
        });
    }
}

fn revocation_races_with_the_cache(env: &Env) {
    let exporter = Exporter::load();
    let (file, mut rng) = (gpu_file(env, 0), env.rng());
    for _ in env.rounds(20) {
        let (buffer, made) = (exporter.allocate(4), AtomicU32::new(0));
        let churn = |page| {
            loop {
                let mr = match reg_mem(&file, buffer.kernel_mr(page * PAGE, PAGE)) {
                    Ok(mr) => mr,
                    Err(Errno::EFAULT) => continue,
                    Err(errno) => return assert_eq!(errno, Errno::ENODEV),
                };
                made.fetch_add(1, Relaxed);
                file.dereg_mem(mr.dereg_params()).unwrap();
                // The first would get hits for ever, if an entry could outlive the revocation.
                if page != 0 {
                    file.gpu_evict_range(mr.addr, PAGE).unwrap();
                }
                thread::yield_now();
            }
        };
        let goal = rng.u32(..6);
        thread::scope(|scope| {
            for page in 0..3 {
                scope.spawn(move || churn(page));
            }
            wait_until("registrations", || made.load(Relaxed) >= goal);
            exporter.revoke(&buffer);
        });
        wait_until("the release", || buffer.other_references() == 0);
        assert_fields!(gpu_stats(&file), count: 0);
    }
}
