// SPDX-License-Identifier: GPL-2.0

//! Several jobs, several devices, and a job under limits.

use super::{IDLE_PRIORITY, JOB_KEY, LANES, PingPong};
use crate::{
    network::{add_second_rail, connected_qps},
    shell::{HOSTS, Undo, as_user, on_both, run},
};
use std::{thread, time::Duration};

/// One job's connections are still closing when the next asks for the same ones.
pub fn same_key() {
    let jobs = [(); 3].map(|()| PingPong::new(300_001, 4, &format!("PSM3_RDMA=1 {JOB_KEY}")));
    for job in jobs {
        job.run().expect_rv_writes(job.rdma_bytes());
    }
}

/// The jobs have one key, so only their users tell them apart. They send different sizes, and a
/// connection's counters cover all who share it.
pub fn two_users() {
    let [first, second] = [1000, 2000].map(|uid: u16| PingPong {
        port: 7000 + uid,
        prefix: format!("{IDLE_PRIORITY} {}", as_user(uid.into())),
        ..PingPong::new(u64::from(uid) * 501, 12, &format!("PSM3_RDMA=1 {JOB_KEY}"))
    });
    let check = |job: &PingPong| {
        let counters = job.run();
        counters.expect_rv_writes(job.rdma_bytes());
        for host in HOSTS {
            let own = counters.sum(host, "event.recv_write_bytes");
            counters.expect(host, "conn.recv_write_bytes", own..=own);
        }
    };
    thread::scope(|scope| {
        let start = |job, jobs_in_all| {
            let running = scope.spawn(move || check(job));
            while connected_qps().len() < jobs_in_all * LANES {
                assert!(!running.is_finished(), "a job had no lanes of its own");
                thread::sleep(Duration::from_millis(100));
            }
        };
        let signal = |name| format!("kill -{name} -$(cat {}/0/pid)", first.directory);
        start(&first, 1);
        // The first waits for the second, however long that takes to start.
        let _resume = Undo(&["n1"], signal("CONT"));
        run(&signal("STOP"));
        start(&second, 2);
    });
}

pub fn multi_rail() {
    let _rail = add_second_rail();
    let job = PingPong::new(4 << 20, 4, "PSM3_RDMA=1 PSM3_MULTIRAIL=1");
    let counters = job.run();
    counters.expect_rv_writes(job.rdma_bytes());
    for place in ["n1/rxe0", "n1/rxe1", "n2/rxe0", "n2/rxe1"] {
        counters.expect(place, "event.recv_write_bytes", job.size..);
    }
}

/// One message has more windows than the job's cgroup has objects, and each is an MR.
pub fn in_a_cgroup() {
    const CGROUP: &str = "/sys/fs/cgroup/rv-psm3";
    const OBJECTS: u64 = 250;
    on_both(&format!(
        "echo +rdma >/sys/fs/cgroup/cgroup.subtree_control && mkdir {CGROUP}"
    ));
    let _remove = Undo(&HOSTS, format!("rmdir {CGROUP}"));
    on_both(&format!(
        "echo rxe0 hca_object={OBJECTS} >{CGROUP}/rdma.max"
    ));
    let enter = format!(r#"sh -c 'echo 0 >{CGROUP}/cgroup.procs && exec "$@"' sh"#);
    let job = PingPong {
        prefix: format!("{IDLE_PRIORITY} {enter}"),
        ..PingPong::new(40 << 20, 2, "PSM3_RDMA=1")
    };
    let counters = job.run();
    counters.expect_both("rndv_rdma_cpu_send_bytes", job.rdma_bytes()..);
    counters.expect_both("rv_miss", OBJECTS..);
    counters.expect_both("rv_max_nelems", 1..OBJECTS);
    counters.expect_both("rv_evict", 1..);
    counters.expect_both("rv_failed", 0..=0);
}
