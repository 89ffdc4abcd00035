// SPDX-License-Identifier: GPL-2.0

//! Each allocation and user copy of a call, failed in turn.
//!
//! What these leak shows in the kmemleak scan with which `scripts/vm` ends.

use super::prelude::*;
use crate::fixture::{
    fabric::{Cache, Fabric, KernelMrs},
    filter::Filter,
    gpu::{Allocation, attach_gpu, gpu_stats, open_gpu},
    system::{Footprint, KernelLog, Setting, pinned_bytes},
    user_mrs::new_pd,
};
use rv::Errno;
use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    time::Duration,
};

pub const TESTS: &[Test] = tests![
    in_open.group(Group::Debug),
    in_attach.group(Group::Debug),
    in_mmap.group(Group::Debug),
    in_kernel_registration.group(Group::Debug),
    in_gpu_attach.group(Group::Debug),
    in_gpu_registration.group(Group::Debug),
    in_gpu_user_registration.group(Group::Debug),
    in_gpu_mapping.group(Group::Debug),
    in_create.group(Group::Debug),
    in_connect.group(Group::Debug),
    in_a_post_that_waits.group(Group::Debug),
    in_the_background.group(Group::Debug).campaign(),
];

/// Fails the `nth` thing that can fail.
struct Injector {
    control: File,
    nth: u32,
    has_struck: bool,
    refusals: u32,
}

impl Injector {
    /// Makes the call with the fault, and again without one if it failed.
    #[track_caller]
    fn call<T>(&mut self, call: impl Fn() -> raw::Result<T>) -> T {
        let (nth, mut left) = (self.nth, [0; 16]);
        self.control
            .write_at(nth.to_string().as_bytes(), 0)
            .unwrap();
        let result = call();
        // Reading it back can be what fails, if the call left it armed.
        self.has_struck = self.control.read_at(&mut left, 0).is_ok() && left.starts_with(b"0\n");
        while self.control.write_at(b"0", 0).is_err() {}

        result.unwrap_or_else(|errno| {
            assert!(self.has_struck, "{errno} with no fault");
            assert!(
                matches!(errno, Errno::ENOMEM | Errno::EFAULT),
                "{errno} for fault {nth}"
            );
            self.refusals += 1;
            call().unwrap_or_else(|errno| panic!("{errno} on retrying after fault {nth}"))
        })
    }
}

fn debug_setting((name, value): (&str, &str)) -> Setting {
    Setting::new(&format!("/sys/kernel/debug/{name}"), value)
}

/// Runs `test` with every kind of allocation open to faults. It must leave nothing behind.
fn with_faults_allowed(test: impl FnOnce()) {
    let _settings = [
        ("failslab/ignore-gfp-wait", "N"),
        ("failslab/verbose", "0"),
        ("fail_page_alloc/ignore-gfp-wait", "N"),
        ("fail_page_alloc/ignore-gfp-highmem", "N"),
        ("fail_page_alloc/min-order", "0"),
        ("fail_page_alloc/verbose", "0"),
        ("fail_usercopy/verbose", "0"),
    ]
    .map(debug_setting);
    // A vmalloc that fails prints its stack, which on the console would count as trouble.
    let _console = Setting::new("/proc/sys/kernel/printk", "1");
    let (mut log, footprint) = (KernelLog::follow(), Footprint::of_idle_host());
    test();
    footprint.assert_restored();
    let lines = log.lines();
    let is_trouble = |line: &String| line.contains("WARNING:") || line.contains("BUG:");
    if let Some(first) = lines.iter().position(is_trouble) {
        panic!("{}", lines[first..].join("\n"));
    }
}

/// Runs `round`, which starts afresh and uses the injector once, until no fault strikes.
fn for_each_fault(mut round: impl FnMut(&mut Injector)) {
    let control = File::options()
        .read(true)
        .write(true)
        .open("/proc/thread-self/fail-nth");
    let mut injector = Injector {
        control: control.unwrap(),
        nth: 0,
        has_struck: true,
        refusals: 0,
    };
    with_faults_allowed(|| {
        while injector.has_struck {
            injector.nth += 1;
            round(&mut injector);
            assert_eq!(pinned_bytes(), 0);
        }
    });
    println!(
        "{} faults, {} refusals",
        injector.nth - 1,
        injector.refusals
    );
    assert!(injector.refusals > 0);
}

fn small_job(env: &Env) -> Config {
    Config {
        queue_depth: 4,
        ..env.new_job()
    }
}

fn in_open(_: &Env) {
    for_each_fault(|injector| {
        injector.call(raw::File::open).negotiate().unwrap();
    });
}

fn in_attach(env: &Env) {
    let (port, buffer) = (&env.ports[0], pages(1));
    for joins in [false, true] {
        for_each_fault(|injector| {
            let config = small_job(env);
            let _founder = joins.then(|| Rank::attach(port, &config));
            let (file, params) = (open(), raw::attach_params(port, &config).unwrap());
            injector.call(|| file.attach(params));
            register(&file, address(&buffer), PAGE, WRITABLE).unwrap();
        });
    }
}

fn in_mmap(env: &Env) {
    for_each_fault(|injector| {
        let (file, config) = (open(), small_job(env));
        file.attach(raw::attach_params(&env.ports[0], &config).unwrap())
            .unwrap();
        let ring = injector.call(|| raw::Ring::map(&file, config.ring_slots));
        assert_eq!(
            ring.slot(config.ring_slots - 1).map(|it| it.event_type),
            Some(0)
        );
    });
}

fn in_registration<F: Fabric>(env: &Env) {
    for_each_fault(|injector| {
        let fabric = F::new(env);
        let (cache, buffer) = (fabric.attach(), pages(2));
        let (data, pinned) = (fill(&buffer, 1), pinned_bytes());
        let mr = injector.call(|| cache.register(address(&buffer), 2 * PAGE));
        assert!(cache.send(&mr) == data);
        // The call that failed has left no reference behind.
        cache.deregister(&mr);
        cache.file().evict_range(mr.addr, mr.length).unwrap();
        assert_eq!(pinned_bytes(), pinned);
    });
}

fn in_kernel_registration(env: &Env) {
    in_registration::<KernelMrs>(env);
}

fn in_a_post_that_waits(env: &Env) {
    let wire = Wire::add();
    let ports = wire.ipv4();
    wire.far.enter(|| Filter::prepare(&ports[1]));
    for_each_fault(|injector| {
        // The receiver's window is 47.
        let deep = changed(env.new_job(), |job| job.lanes = 1);
        let shallow = changed(deep.clone(), |job| job.queue_depth = 1);
        let Pair { server, client } = &wire.connect_unlike(&ports, [&deep, &shallow]);
        let post = |id| server.file.post(server.write(client.inbox(), 8, id));
        wire.losing_writes(&ports[1], || {
            assert!((0..47).all(|id| post(id).is_ok()));
            injector.call(|| post(47));
        });
        for id in 0..48 {
            assert_fields!(server.expect_sent(), wr_id: id);
        }
        assert_fields!(server.conn_stats(), post_write: 48);
    });
}

fn in_gpu_attach(env: &Env) {
    let allocation = Allocation::udmabuf(1);
    for_each_fault(|injector| {
        let (file, mut params) = (open_gpu(), attach_params(env));
        params.rdma_mode = RV_RDMA_MODE_USER as u8;
        injector.call(|| file.attach_gpu(params));
        allocation.map(&file);
    });
}

/// Each round is the first miss of a file in `mode`, which `call` makes.
fn in_gpu_miss(env: &Env, mode: u32, call: impl Fn(&raw::File, &Allocation, &mut Injector)) {
    let allocation = Allocation::udmabuf(2);
    for_each_fault(|injector| {
        let file = attach_gpu(&env.ports[0], &small_job(env), mode, 0);
        call(&file, &allocation, injector);
        // The call that failed has left no reference behind.
        assert_fields!(gpu_stats(&file), count: 1, inuse: 0);
        file.gpu_evict_amount(0, 1).unwrap();
        assert_eq!(allocation.other_references(), 0);
    });
}

fn in_gpu_registration(env: &Env) {
    in_gpu_miss(env, RV_RDMA_MODE_KERNEL, |file, allocation, injector| {
        let mr = injector.call(|| allocation.register(file));
        file.dereg_mem(mr.dereg_params()).unwrap();
    });
}

fn in_gpu_user_registration(env: &Env) {
    in_gpu_miss(env, RV_RDMA_MODE_USER, |file, allocation, injector| {
        let pd = new_pd(&env.ports[0]);
        let mr = injector.call(|| reg_mem(file, allocation.user_mr(&pd)));
        file.dereg_mem(mr.dereg_params()).unwrap();
    });
}

fn in_gpu_mapping(env: &Env) {
    in_gpu_miss(env, RV_RDMA_MODE_GPU_ONLY, |file, allocation, injector| {
        injector.call(|| file.gpu_pin_mmap(allocation.mapping()));
    });
}

fn in_create(env: &Env) {
    let [low, high] = &env.ports;
    for_each_fault(|injector| {
        let config = small_job(env);
        let server = Rank::attach(low, &config);
        let params = raw::create_params(low, &high.as_peer());
        injector.call(|| server.file.conn_create(params));
        let client = End::create(high, low.as_peer(), &config);
        client.start();
        client.wait_connected(client.conn);
    });
}

fn in_connect(env: &Env) {
    for_each_fault(|injector| {
        let pair = Pair::create(&env.ports, &small_job(env));
        let client = &pair.client;
        let path = raw::path_record(&client.port, &client.peer);
        injector.call(|| client.file.conn_connect(client.conn.handle, path));
        pair.start();
        client.send_checked(&pair.server, 1);
    });
}

/// Runs `work` while the kernel's worker threads, which `fail-nth` cannot reach, fail at random.
fn with_failing_workers(work: impl FnOnce()) {
    let tasks = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path());
    let is_worker = |task: &std::path::PathBuf| {
        fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("kworker"))
    };
    let workers: Vec<_> = tasks.filter(is_worker).collect();
    // Workers come and go.
    let mark = |value| {
        for task in &workers {
            let _ = fs::write(task.join("make-it-fail"), value);
        }
    };
    // Only rv's memory, which is charged. One packet that rxe cannot allocate ends its QP 1.
    let caches = fs::read_dir("/sys/kernel/slab").unwrap().flatten();
    let _caches: Vec<_> = caches
        .filter(|cache| {
            cache
                .file_name()
                .as_encoded_bytes()
                .starts_with(b"kmalloc-cg-")
        })
        .map(|cache| Setting::new(cache.path().join("failslab").to_str().unwrap(), "1"))
        .collect();
    let _cache_filter = debug_setting(("failslab/cache-filter", "Y"));
    mark("1");
    let _filter = debug_setting(("failslab/task-filter", "Y"));
    let _times = debug_setting(("failslab/times", "1000000"));
    let chance = debug_setting(("failslab/probability", "3"));
    work();
    drop(chance);
    mark("0");
}

/// Lanes connect and recover in work items. Whatever fails there, a client comes to a verdict.
fn in_the_background(env: &Env) {
    let (mut survived, mut failed) = (0, 0);
    with_faults_allowed(|| {
        for _ in env.rounds(5) {
            let config = Config {
                reconnect_timeout: Duration::from_secs(10),
                ..small_job(env)
            };
            let pair = Pair::create(&env.ports, &config);
            let Pair { server, client } = &pair;
            let (file, handle) = (&client.file, client.conn.handle);
            let reaches = |lane, count| {
                wait_for("a verdict", || match file.conn_count(handle, lane) {
                    Ok(now) => (now >= count).then_some(true),
                    Err(_) => Some(false),
                })
            };
            let recovers = || {
                let mut write = client.write(server.inbox(), 8, 0);
                write.rkey ^= 0x80;
                file.post(write).map_or_else(
                    |errno| errno == Errno::EAGAIN,
                    |posted| {
                        assert_ne!(client.next_event().status, 0);
                        reaches(posted.sconn_index, posted.conn_count + 1)
                    },
                )
            };
            with_failing_workers(|| {
                server.start();
                client.start();
                match reaches(0, 1) && reaches(1, 1) && recovers() && recovers() {
                    true => survived += 1,
                    false => failed += 1,
                }
            });
        }
    });
    println!("{survived} connections survived, {failed} failed");
    let pair = Pair::new(env);
    pair.client.send_checked(&pair.server, 1);
}
