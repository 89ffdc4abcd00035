// SPDX-License-Identifier: GPL-2.0

//! `rvctl metrics`: what Prometheus is told.

mod page;

use crate::{
    cli,
    clock::UnixTime,
    model::{FaultCounts, GpuCache, Health, Node, Peer, Rank, peer_address},
    module::Module,
    print,
    text::printable,
};
use anyhow::{Context, Result};
use page::{Family, Page, labels};
use rv::{Port, snapshot::PeerAddress};
use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write as _},
    path::Path,
};

#[rustfmt::skip]
const NODE: &[Family<Node>] = &[
    ("rv_lane_recoveries_total", "Lanes that were connected again after a fault.", |n| n.recoveries),
    ("rv_lane_failures_total", "Lanes that failed for good.", |n| n.failures),
];

#[rustfmt::skip]
const FAULTS: &[Family<FaultCounts>] = &[
    ("rv_fault_recoveries_total", "Lanes that recovered, by cause.", |f| f.recoveries),
    ("rv_fault_failures_total", "Lanes that failed for good, by cause.", |f| f.failures),
];

#[rustfmt::skip]
const PEER_FAULTS: &[Family<FaultCounts>] = &[
    ("rv_peer_fault_recoveries_total", "Lanes of any job to the peer that recovered.", |f| f.recoveries),
    ("rv_peer_fault_failures_total", "Lanes of any job to the peer that failed for good.", |f| f.failures),
];

#[rustfmt::skip]
const PEER: &[Family<Peer>] = &[
    ("rv_peer_recoveries_total", "Recoveries of the lanes to the peer.", Peer::recoveries),
    ("rv_peer_sent_bytes_total", "Bytes posted to the peer.", |p| p.traffic().sent_bytes),
    ("rv_peer_sent_writes_total", "Writes posted to the peer.", |p| p.traffic().sent_writes),
    ("rv_peer_failed_writes_total", "Writes to the peer that failed.", |p| p.traffic().failed_writes),
    ("rv_peer_received_bytes_total", "Bytes from the peer.", |p| p.traffic().received_bytes),
    ("rv_peer_received_writes_total", "Writes from the peer.", |p| p.traffic().received_writes),
];

#[rustfmt::skip]
const RANK: &[Family<Rank>] = &[
    ("rv_rank_sent_bytes_total", "Bytes that the rank has sent.", |r| r.traffic.sent_bytes),
    ("rv_rank_received_bytes_total", "Bytes that it has received.", |r| r.traffic.received_bytes),
    ("rv_rank_held_events", "Events that wait for room in its ring.", |r| r.held_events.into()),
    ("rv_rank_lost_events_total", "Events dropped since it did not read them.", |r| r.lost_events),
    ("rv_cache_bytes", "Memory that the rank's cache pins.", |r| r.cache.bytes),
    ("rv_cache_limit_bytes", "The most that it may pin.", |r| r.cache.limit_bytes),
    ("rv_cache_hits_total", "Registrations found in the cache.", |r| r.cache.hits),
    ("rv_cache_misses_total", "Registrations added to it.", |r| r.cache.misses),
    ("rv_cache_evictions_total", "Entries evicted.", |r| r.cache.evictions),
    ("rv_cache_invalidations_total", "Idle entries whose pages went.", |r| r.cache.invalidations),
    ("rv_cache_refusals_total", "Registrations that failed or found no room.", |r| r.cache.refusals),
];

#[rustfmt::skip]
const GPU: &[Family<GpuCache>] = &[
    ("rv_gpu_sent_bytes_total", "Bytes posted from GPU memory.", |g| g.sent_bytes),
    ("rv_gpu_cache_bytes", "GPU memory in the process's cache.", |g| g.cache.bytes),
    ("rv_gpu_cache_limit_bytes", "The most that it may hold.", |g| g.cache.limit_bytes),
    ("rv_gpu_cache_hits_total", "MRs and mappings found in the cache.", |g| g.cache.hits),
    ("rv_gpu_cache_misses_total", "MRs and mappings added to it.", |g| g.cache.misses),
    ("rv_gpu_cache_evictions_total", "Entries evicted.", |g| g.cache.evictions),
    ("rv_gpu_cache_invalidations_total", "Idle entries whose allocation went.", |g| g.cache.invalidations),
    ("rv_gpu_cache_refusals_total", "Requests that failed or found no room.", |g| g.cache.refusals),
];

/// Without a module it still writes `rv_up 0`, so that old values do not linger in the file.
pub fn run(options: &cli::Metrics) -> Result<()> {
    let node = Module::open().map_err(Into::into);
    let node = node.and_then(|module| module.snapshot());
    let page = render(node.as_ref().ok(), &Port::all().unwrap_or_default());
    match &options.output {
        Some(path) => {
            replace(path, &page).with_context(|| format!("cannot write {}", path.display()))?;
        }
        None => print(&page)?,
    }
    node.map(drop)
}

fn replace(path: &Path, page: &str) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // The collector reads only names that end in .prom.
    let draft = path.with_extension(format!("{:08x}.tmp", fastrand::u32(..)));
    let written = File::create_new(&draft)?.write_all(page.as_bytes());
    written
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn render(node: Option<&Node>, ports: &[Port]) -> String {
    let mut page = Page::default();
    let up = Some(node.is_some().into());
    page.single("rv_up", "Whether the module answered.", up);
    if let Some(node) = node {
        page.families(NODE, &[(String::new(), node)]);
        page.faults(node);
        page.addresses(ports);
        page.jobs(node);
        page.pinned(node);
        page.peers(node);
        page.ranks(node);
        page.gpu_caches(node);
    }
    page.0
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl Page {
    fn jobs(&mut self, node: &Node) {
        let devices = node.devices.iter();
        let jobs = devices.map(|device| (labels!(device = device.name), device.jobs.len() as u64));
        self.family("rv_device_jobs", "Jobs on the device.", jobs);

        // Prometheus itself sets the label `job`.
        let ranks = node.jobs().map(|(device, job)| {
            let labels = labels!(
                device = device.name,
                rv_job = job.id,
                user = job.user,
                address = job.address
            );
            (labels, job.ranks.len() as u64)
        });
        self.family("rv_job_ranks", "Ranks of the job on this node.", ranks);
    }

    fn peers(&mut self, node: &Node) {
        let peers = node.peers().map(|(device, job, peer)| {
            let labels = labels!(
                device = device.name,
                rv_job = job.id,
                peer = peer.address,
                id = peer.id
            );
            (labels, peer)
        });
        let peers: Vec<_> = peers.collect();
        let lanes = peers.iter().flat_map(|(labels, peer)| {
            Health::ALL.map(|health| {
                let labels = format!("{labels},{}", labels!(health = health.name()));
                (labels, peer.lanes_that_are(health) as u64)
            })
        });
        self.family("rv_peer_lanes", "Lanes to the peer, by health.", lanes);
        self.families(PEER, &peers);
        let times = peers.iter().map(|(labels, peer)| {
            let time = peer.write_time;
            (labels, time.total_seconds, time.timed_writes)
        });
        let help = "From post to completion, for a sample of the writes to the peer.";
        self.summary("rv_peer_write_seconds", help, times);
    }

    fn ranks(&mut self, node: &Node) {
        let ranks = node.ranks().map(|(device, job, rank)| {
            let labels = labels!(
                device = device.name,
                rv_job = or_empty(job.map(|job| job.id)),
                pid = or_empty(rank.pid),
                command = rank.command,
                id = rank.id
            );
            (labels, rank)
        });
        self.families(RANK, &ranks.collect::<Vec<_>>());
    }

    fn gpu_caches(&mut self, node: &Node) {
        let caches = node.gpu_caches.iter().map(|gpu| {
            let labels = labels!(pid = or_empty(gpu.pid), command = gpu.command, id = gpu.id);
            (labels, gpu)
        });
        self.families(GPU, &caches.collect::<Vec<_>>());
    }

    fn faults(&mut self, node: &Node) {
        let (mut causes, mut peers) = (Vec::new(), Vec::new());
        for counts in &node.faults {
            match &counts.peer {
                None => causes.push((labels!(cause = counts.cause), counts)),
                Some(peer) => peers.push((labels!(peer = peer, cause = counts.cause), counts)),
            }
        }
        self.families(FAULTS, &causes);
        self.families(PEER_FAULTS, &peers);
        let times = |read: fn(&FaultCounts) -> Option<UnixTime>| {
            let peers = peers.iter();
            peers.filter_map(move |(labels, counts)| Some((labels.clone(), read(counts)?.0)))
        };
        self.family(
            "rv_peer_last_failure_timestamp_seconds",
            "When a lane to the peer last failed for good.",
            times(|counts| counts.last_failure_time),
        );
        self.family(
            "rv_peer_last_recovery_timestamp_seconds",
            "When a lane to the peer last recovered.",
            times(|counts| counts.last_recovery_time),
        );
        let help = "Ranks that a signal has ended.";
        self.single("rv_killed_ranks_total", help, node.killed_ranks);
    }

    /// Every way in which another node's label `peer` can name this one.
    fn addresses(&mut self, ports: &[Port]) {
        let addresses = ports.iter().flat_map(|port| {
            let lid = port.lid.map(|lid| PeerAddress::Lid(lid.into()));
            let addresses = lid.into_iter().chain([PeerAddress::Gid(port.gid)]);
            addresses.map(|address| {
                let labels = labels!(
                    device = printable(port.device.as_bytes()),
                    port = port.number,
                    address = peer_address(address)
                );
                (labels, 1)
            })
        });
        let help = "An address of this node, as its peers name it.";
        self.family("rv_port_address_info", help, BTreeSet::from_iter(addresses));
    }

    fn pinned(&mut self, node: &Node) {
        let (mut users, mut jobs) = (Vec::new(), Vec::new());
        for user in &node.users {
            let owner = labels!(user = user.user, uid = user.uid);
            for job in &user.jobs {
                let labels = labels!(
                    device = job.device,
                    rv_job = or_empty(job.id),
                    slurm_job = or_empty(job.slurm_job)
                );
                jobs.push((format!("{labels},{owner}"), job.pinned_bytes));
            }
            users.push((owner, user.pinned_bytes));
        }
        let help = "Host memory that the job's ranks pin.";
        self.family("rv_job_pinned_bytes", help, jobs);
        let help = "Host memory that the user's ranks pin.";
        self.family("rv_user_pinned_bytes", help, users);
        let help = "The most that one user may pin.";
        self.single("rv_user_pinned_limit_bytes", help, node.user_limit_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::examples;

    fn samples(page: &str, name: &str) -> Vec<String> {
        let lines = page.lines().filter_map(|line| line.strip_prefix(name));
        lines.map(String::from).collect()
    }

    #[test]
    fn faults_times_and_totals_have_their_labels() {
        let page = render(Some(&examples::node()), &[]);
        let of = |name| samples(&page, name);
        assert_eq!(
            of("rv_fault_failures_total"),
            [r#"{cause="unreachable"} 4"#]
        );
        let by_peer = r#"{peer="192.0.2.2",cause="unreachable"} 4"#;
        assert_eq!(of("rv_peer_fault_failures_total"), [by_peer]);
        assert_eq!(of("rv_peer_last_failure_timestamp_seconds").len(), 1);
        assert!(of("rv_peer_last_recovery_timestamp_seconds").is_empty());
        assert!(of("rv_peer_write_seconds_sum")[0].ends_with("} 0.016"));
        assert!(of("rv_peer_write_seconds_count")[0].ends_with("} 4"));
        let user_mode = r#"{device="rxe0",rv_job="",slurm_job="",user="70001",uid="70001"} 24576"#;
        assert_eq!(of("rv_job_pinned_bytes")[0], user_mode);
        let user = r#"{user="70001",uid="70001"} 28672"#;
        assert_eq!(of("rv_user_pinned_bytes")[0], user);
        assert!(of("rv_user_pinned_limit_bytes").is_empty());
    }

    #[test]
    fn infiniband_has_two_names_and_none_is_repeated() {
        let port = |gid_index| Port {
            device: "ib0".into(),
            number: 1,
            gid_index,
            gid: "fe80::1".parse().unwrap(),
            lid: Some(0x1a),
            mtu: rv::Mtu::Bytes2048,
            interface: None,
        };
        let page = render(Some(&examples::node()), &[port(0), port(1)]);
        let found = samples(&page, r#"rv_port_address_info{device="ib0",port="1","#);
        assert_eq!(
            found,
            [r#"address="fe80::1"} 1"#, r#"address="lid 0x1a"} 1"#]
        );
    }
}
