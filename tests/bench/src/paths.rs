// SPDX-License-Identifier: GPL-2.0

//! Two ways to do the same job: write with immediate data, and learn of it at both ends.

use crate::{
    Result,
    steps::{Span, good_event, prepare_write},
};
use rv::{
    Buffer, Config, Port,
    raw::{ACCESS_LOCAL_WRITE, ACCESS_REMOTE_WRITE},
    sys::{rv_batch_result, rv_batch_write, rv_post_write_params_in},
};
use rv_fixture::{PATIENCE, Rank};
use std::time::Instant;
use verbs::{
    CompletionQueue, Context, MemoryRegion, Operation, ProtectionDomain, QueuePair, ReceiveChain,
    SendChain, Work,
    sys::{IBV_WC_SUCCESS, ibv_wc},
};

/// The most writes in flight.
pub const WINDOW: usize = 64;
const RECEIVE_CHAIN: usize = 32;
const QP_DEPTH: u16 = 127;

/// What one exchange posts.
#[derive(Clone, Copy)]
pub enum Burst {
    Single,
    /// [`WINDOW`] writes, a call each.
    Streamed,
    /// [`WINDOW`] writes in one call.
    Batched,
}

impl Burst {
    pub fn writes(self) -> usize {
        match self {
            Self::Single => 1,
            Self::Streamed | Self::Batched => WINDOW,
        }
    }
}

pub trait Path {
    fn post_one(&mut self) -> Result<()>;

    /// Posts [`WINDOW`] writes. Gives the number of completions that the sender will get.
    fn post_batch(&mut self) -> Result<usize>;

    /// Reads the completions of both ends, and counts them.
    fn poll(&mut self) -> Result<usize>;

    /// Whether the target holds what the source does.
    fn has_delivered(&self) -> bool;

    /// Posts a burst and reads all of its completions, calling `pause` between looks.
    fn exchange(&mut self, burst: Burst, pause: impl Fn()) -> Result<()> {
        let writes = burst.writes();
        let sends = match burst {
            Burst::Batched => self.post_batch()?,
            _ => (0..writes)
                .try_for_each(|_| self.post_one())
                .map(|()| writes)?,
        };
        let mut missing = sends + writes;
        let (mut looks, mut stuck_since) = (0u32, None);
        loop {
            missing = missing
                .checked_sub(self.poll()?)
                .ok_or("too many completions")?;
            if missing == 0 {
                return Ok(());
            }
            looks = looks.wrapping_add(1);
            if looks % 4096 == 0
                && stuck_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
            {
                return Err(format!("{missing} completions never came").into());
            }
            pause();
        }
    }

    /// Exchanges enough to have used every lane, and checks that data arrives.
    fn warm_up(&mut self) -> Result<()> {
        (0..8).try_for_each(|_| self.exchange(Burst::Single, std::thread::yield_now))?;
        let delivered = self.has_delivered().then_some(());
        Ok(delivered.ok_or("the data did not arrive")?)
    }
}

struct Buffers {
    source: Buffer,
    target: Buffer,
}

impl Buffers {
    fn new(len: usize) -> Result<Self> {
        let (source, target) = (Buffer::new(len)?, Buffer::new(len)?);
        source.write_at(0, &Vec::from_iter((1..=251).cycle().take(len)));
        Ok(Self { source, target })
    }

    fn are_equal(&self) -> bool {
        self.source.to_vec() == self.target.to_vec()
    }
}

/// Two ranks of a job, on two nodes.
pub struct RvPath {
    pub sender: Rank,
    pub receiver: Rank,
    pub write: rv_post_write_params_in,
    batch: [rv_batch_write; WINDOW],
    results: [rv_batch_result; WINDOW],
    buffers: Buffers,
}

impl RvPath {
    pub fn new(nodes: &[Port; 2], job: &Config, len: usize) -> Result<Self> {
        Self::between(nodes, [job, job], len)
    }

    /// The same, with settings for each end.
    pub fn between(nodes: &[Port; 2], jobs: [&Config; 2], len: usize) -> Result<Self> {
        let [sender, receiver] = [0, 1].map(|end| Rank::attach(&nodes[end], jobs[end]));
        let buffers = Buffers::new(len)?;
        let (source, target) = (Span::whole(&buffers.source), Span::whole(&buffers.target));
        let write = prepare_write(&sender, &receiver, source, target)?;
        let batched = rv_batch_write {
            handle: write.handle,
            mr_handle: write.loc_mr_handle,
            loc_addr: write.loc_addr,
            rem_addr: write.rem_addr,
            wr_id: write.wr_id,
            length: len.try_into()?,
            rkey: write.rkey,
            immed: write.immed,
            flags: 0,
        };
        Ok(Self {
            sender,
            receiver,
            write,
            batch: [batched; WINDOW],
            results: [rv_batch_result::default(); WINDOW],
            buffers,
        })
    }
}

impl Path for RvPath {
    #[inline]
    fn post_one(&mut self) -> Result<()> {
        self.sender.file.post(self.write)?;
        Ok(())
    }

    fn post_batch(&mut self) -> Result<usize> {
        let mut rest = &self.batch[..];
        while !rest.is_empty() {
            rest = &rest[self.sender.file.post_batch(rest, &mut self.results)?..];
        }
        Ok(WINDOW)
    }

    #[inline]
    fn poll(&mut self) -> Result<usize> {
        let mut count = 0;
        for rank in [&self.sender, &self.receiver] {
            while good_event(rank)?.is_some() {
                count += 1;
            }
        }
        Ok(count)
    }

    fn has_delivered(&self) -> bool {
        self.buffers.are_equal()
    }
}

/// A connected pair of QPs, one on each of two nodes.
pub fn connect_pair(
    [here, there]: &[Port; 2],
    pd: &ProtectionDomain,
    [our_cq, their_cq]: [&CompletionQueue; 2],
    depth: u16,
) -> Result<[QueuePair; 2]> {
    let ours = QueuePair::new(pd, our_cq, depth.into())?;
    let theirs = QueuePair::new(pd, their_cq, depth.into())?;
    ours.connect(here, &there.as_peer(), theirs.number())?;
    theirs.connect(there, &here.as_peer(), ours.number())?;
    Ok([ours, theirs])
}

pub fn register(pd: &ProtectionDomain, span: Span) -> Result<MemoryRegion> {
    let access = ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE;
    // SAFETY: A span lies in a `Buffer`, whose bytes may change at any time.
    Ok(unsafe { pd.register(span.addr as *mut u8, span.length as usize, access) }?)
}

/// A private RC pair. Its requests are built once, its receives go back in chains, and a batch is
/// one chain with only the last write signalled.
///
/// Nothing is sent inline: small writes stand for the overhead of large ones.
pub struct VerbsPath {
    sender: QueuePair,
    receiver: QueuePair,
    single: SendChain,
    batch: SendChain,
    receives: ReceiveChain,
    receives_used: usize,
    completions: [ibv_wc; WINDOW],
    _regions: [MemoryRegion; 2],
    buffers: Buffers,
}

impl VerbsPath {
    pub fn new(nodes: &[Port; 2], len: usize) -> Result<Self> {
        let pd = Context::open(&nodes[0].device)?.alloc_pd()?;
        let cq = || CompletionQueue::new(pd.context(), QP_DEPTH);
        let [sender, receiver] = connect_pair(nodes, &pd, [&cq()?, &cq()?], QP_DEPTH)?;
        let receives = ReceiveChain::new(RECEIVE_CHAIN);
        (0..=WINDOW / RECEIVE_CHAIN).try_for_each(|_| receiver.post_receives(&receives))?;

        let buffers = Buffers::new(len)?;
        let source = register(&pd, Span::whole(&buffers.source))?;
        let target = register(&pd, Span::whole(&buffers.target))?;
        let operation = Operation::WriteWithImmediate(target.remote(0), 0);
        let write = Work::new(operation, source.segment(0, len.try_into()?));
        let batch = (1..=WINDOW).map(|position| Work {
            signalled: position == WINDOW,
            ..write
        });
        Ok(Self {
            sender,
            receiver,
            single: SendChain::new(vec![write]),
            batch: SendChain::new(batch.collect()),
            receives,
            receives_used: 0,
            completions: [ibv_wc::default(); WINDOW],
            _regions: [source, target],
            buffers,
        })
    }
}

#[inline]
fn count_good(completions: &[ibv_wc]) -> Result<usize> {
    match completions.iter().find(|wc| wc.status != IBV_WC_SUCCESS) {
        None => Ok(completions.len()),
        Some(wc) => Err(format!("a completion has status {}", wc.status).into()),
    }
}

impl Path for VerbsPath {
    #[inline]
    fn post_one(&mut self) -> Result<()> {
        Ok(self.sender.post_chain(&self.single)?)
    }

    fn post_batch(&mut self) -> Result<usize> {
        self.sender.post_chain(&self.batch)?;
        Ok(1)
    }

    #[inline]
    fn poll(&mut self) -> Result<usize> {
        let sent = count_good(self.sender.cq().poll(&mut self.completions)?)?;
        let received = count_good(self.receiver.cq().poll(&mut self.completions)?)?;
        self.receives_used += received;
        while self.receives_used >= RECEIVE_CHAIN {
            self.receiver.post_receives(&self.receives)?;
            self.receives_used -= RECEIVE_CHAIN;
        }
        Ok(sent + received)
    }

    fn has_delivered(&self) -> bool {
        self.buffers.are_equal()
    }
}
