// SPDX-License-Identifier: GPL-2.0

//! What one node spends as a job grows, beside one RC QP for each pair of ranks.
//!
//! Both ends of every connection are on this machine, so a node's share is half of the total.

use super::setup::recover;
use crate::{
    Result,
    machine::Machine,
    meter::{await_freed_memory, kernel_kib},
    paths::connect_pair,
    report::{Figure, INSTRUCTIONS, KIB, MILLISECONDS, Samples},
    steps::{Span, attach_each, connect, prepare_write, resident_pages, share_connection},
    worker::Worker,
};
use rv::{Port, sys::rv_post_write_params_in};
use rv_fixture::{Rank, run};
use verbs::{CompletionQueue, Context};

const RANK_COUNTS: [usize; 6] = [1, 4, 16, 32, 64, 128];
const PEER_COUNTS: [usize; 6] = [1, 4, 10, 20, 40, 80];
const RANKS_BESIDE_PEERS: usize = 16;
const MOST_PEERS: usize = PEER_COUNTS[PEER_COUNTS.len() - 1];
const MOST_RANKS: usize = RANK_COUNTS[RANK_COUNTS.len() - 1];

/// The most pairs that are really made. Each costs the same, so the rest is multiplication.
const VERBS_PAIRS: usize = 256;
/// As many receives as a lane has.
const VERBS_DEPTH: u16 = 63;

/// What one node has spent.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    qps: f64,
    pub kib: f64,
    milliseconds: f64,
}

fn count_qps() -> Result<f64> {
    let devices: serde_json::Value = serde_json::from_str(&run("rdma -j resource"))?;
    Ok(devices[0]["qp"].as_f64().ok_or("rdma counts no QPs")?)
}

impl Usage {
    /// Adds one node's share of `work`, which is `count` steps that are spread over `nodes`.
    fn grow(
        &mut self,
        machine: &Machine,
        label: &str,
        [count, nodes]: [usize; 2],
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (qps, kib) = (count_qps()?, kernel_kib()?);
        let cost = machine.meter.cost(label, count.max(1), work)?;
        self.milliseconds += cost.milliseconds * count as f64 / nodes as f64;
        self.kib += (kernel_kib()? - kib) / nodes as f64;
        self.qps += (count_qps()? - qps) / nodes as f64;
        Ok(())
    }

    pub fn of_one_verbs_qp(machine: &Machine) -> Result<Self> {
        let nodes = machine.nodes::<2>()?;
        let pd = Context::open(&nodes[0].device)?.alloc_pd()?;
        let cq = CompletionQueue::new(pd.context(), VERBS_DEPTH)?;
        let (mut usage, mut pairs) = (Self::default(), Vec::new());
        await_freed_memory();
        usage.grow(
            machine,
            "verbs pair",
            [VERBS_PAIRS, 2 * VERBS_PAIRS],
            || {
                let connect = |_| connect_pair(nodes, &pd, [&cq, &cq], VERBS_DEPTH);
                pairs = (0..VERBS_PAIRS).map(connect).collect::<Result<_>>()?;
                Ok(())
            },
        )?;
        Ok(usage)
    }

    fn beside(self, name: &str, qp: Self, pairs: usize) -> [Figure; 3] {
        [
            ("qps", "QPs", self.qps, qp.qps),
            ("memory", KIB, self.kib, qp.kib),
            ("time", MILLISECONDS, self.milliseconds, qp.milliseconds),
        ]
        .map(|(what, unit, ours, each)| {
            let figure = Figure::new(format!("{name}/{what}"), ours, unit);
            figure.beside("a QP per rank pair", each * pairs as f64)
        })
    }
}

fn toggle_all(workers: &[Worker]) -> Result<()> {
    workers.iter().for_each(Worker::toggle);
    Ok(())
}

/// Two nodes with the same number of ranks.
pub fn ranks(machine: &Machine) -> Result<Vec<Figure>> {
    let verbs_qp = Usage::of_one_verbs_qp(machine)?;
    let (nodes, job) = (machine.nodes::<2>()?, machine.new_job());
    let join = |node: usize| {
        let rank = Rank::attach(&nodes[node % 2], &job);
        share_connection(&rank, &nodes[1 - node % 2].as_peer()).unwrap();
        rank
    };
    let workers = (2..2 * MOST_RANKS).map(|node| Worker::spawn(|| join(node)));
    let workers = Vec::from_iter(workers);

    let (mut usage, mut first) = (Usage::default(), Vec::new());
    await_freed_memory();
    usage.grow(machine, "ranks/1", [1, 2], || {
        first = attach_each(nodes, &job);
        connect(&first[0], &first[1]).map(drop)
    })?;
    workers.iter().for_each(Worker::warm_up);
    await_freed_memory();

    let (mut figures, mut joined) = (Vec::new(), 0);
    for count in RANK_COUNTS {
        let name = format!("ranks/{count}");
        let joining = &workers[joined..2 * (count - 1)];
        if !joining.is_empty() {
            usage.grow(machine, &name, [joining.len(), 2], || toggle_all(joining))?;
        }
        joined += joining.len();
        figures.extend(usage.beside(&name, verbs_qp, count * count));
    }

    let close = |label, some: &[Worker]| {
        machine
            .meter
            .instructions(label, some.len(), || toggle_all(some))
    };
    let (few, rest) = workers.split_at(16);
    let (between, last) = rest.split_at(rest.len() - few.len());
    let among_many = close("ranks/128/close", last)?;
    toggle_all(between)?;
    let figure = Figure::new("ranks/128/close", among_many, INSTRUCTIONS);
    figures.push(figure.beside("with 9 ranks", close("ranks/9/close", few)?));
    Ok(figures)
}

/// The instructions of a recovery, in which the server has to find the lane for a REQ.
fn reconnection(
    machine: &Machine,
    label: &str,
    sender: &Rank,
    write: rv_post_write_params_in,
) -> Result<f64> {
    let costs = (0..8).map(|_| Ok(recover(machine, label, sender, write)?.instructions));
    let costs = Samples::new(costs.collect::<Result<Vec<_>>>()?).ok_or("no samples")?;
    // The others include heartbeats of other lanes.
    Ok(costs.percentile(0))
}

/// One node with [`RANKS_BESIDE_PEERS`] ranks, each of which reaches every peer.
pub fn peers(machine: &Machine) -> Result<Vec<Figure>> {
    let verbs_qp = Usage::of_one_verbs_qp(machine)?;
    let ([node, peer_nodes @ ..], job) =
        (machine.nodes::<{ MOST_PEERS + 1 }>()?, machine.new_job());
    let buffer = resident_pages(1);
    let peers = attach_each(peer_nodes, &job);

    let (mut usage, mut ranks) = (Usage::default(), Vec::new());
    await_freed_memory();
    usage.grow(machine, "peers/0", [RANKS_BESIDE_PEERS, 1], || {
        ranks = attach_each(&vec![node.clone(); RANKS_BESIDE_PEERS], &job);
        Ok(())
    })?;
    let (first, others) = ranks.split_first().ok_or("no ranks")?;
    let share = |peer: &Port| {
        others
            .iter()
            .try_for_each(|rank| share_connection(rank, &peer.as_peer()).map(drop))
    };

    let (mut figures, mut reconnections) = (Vec::new(), Vec::new());
    let (mut linked, mut handles) = (0, Usage::default());
    for count in PEER_COUNTS {
        let (name, span) = (format!("peers/{count}"), Span::whole(&buffer));
        let mut newest = None;
        usage.grow(machine, &name, [count - linked, 2], || {
            peers[linked..count - 1]
                .iter()
                .try_for_each(|peer| connect(first, peer).map(drop))?;
            newest = Some(prepare_write(first, &peers[count - 1], span, span)?);
            Ok(())
        })?;
        let steps = (count - linked) * others.len();
        handles.grow(machine, "peers/handle", [steps, 1], || {
            peer_nodes[linked..count].iter().try_for_each(share)
        })?;
        linked = count;
        let total = Usage {
            qps: usage.qps + handles.qps,
            kib: usage.kib + handles.kib,
            milliseconds: usage.milliseconds + handles.milliseconds,
        };
        figures.extend(total.beside(&name, verbs_qp, count * RANKS_BESIDE_PEERS.pow(2)));
        if let (1 | MOST_PEERS, Some(write)) = (count, newest) {
            reconnections.push(reconnection(
                machine,
                &format!("{name}/reconnect"),
                first,
                write,
            )?);
        }
    }

    let count = (MOST_PEERS * others.len()) as f64;
    let reconnect = Figure::new("peers/80/reconnect", reconnections[1], INSTRUCTIONS);
    figures.extend([
        reconnect.beside("with 1 peer", reconnections[0]),
        Figure::new("peers/handle/memory", handles.kib / count, KIB),
        Figure::new(
            "peers/handle/time",
            handles.milliseconds / count,
            MILLISECONDS,
        ),
    ]);
    Ok(figures)
}
