// SPDX-License-Identifier: GPL-2.0

//! Completion queues and reliably connected queue pairs.
//!
//! Posting and polling are inline functions in C, so they go through the context's table here.

use crate::{
    Context, Object, ProtectionDomain, ReceiveChain, Segment, SendChain, Work, check, sys::*,
};
use rv::{Peer, Port, raw};
use std::{
    ffi::c_int,
    io::{Error, ErrorKind, Result},
    ptr::null_mut,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// 4.096 µs × 2^17, about half a second, as on the module's lanes.
const ACK_TIMEOUT: u8 = 17;
/// Soft-RoCE takes 7 as "for ever".
const RETRIES: u8 = 6;
const RNR_RETRY_FOR_EVER: u8 = 7;
/// The code for 0.64 ms.
const RNR_DELAY: u8 = 12;

/// A completion queue without a completion channel.
#[derive(Clone)]
pub struct CompletionQueue {
    cq: Arc<Object<ibv_cq>>,
    context: Context,
}

impl CompletionQueue {
    /// Creates a queue with room for at least `entries`.
    pub fn new(context: &Context, entries: u16) -> Result<Self> {
        // SAFETY: The context is open, and stays so for as long as the queue.
        let cq = unsafe {
            let cq = ibv_create_cq(
                context.0.as_ptr(),
                entries.into(),
                null_mut(),
                null_mut(),
                0,
            );
            Object::new(cq, ibv_destroy_cq)
        }?;
        Ok(Self {
            cq: Arc::new(cq),
            context: context.clone(),
        })
    }

    /// Takes the completions that are there, as many as fit into `room`.
    pub fn poll<'a>(&self, room: &'a mut [ibv_wc]) -> Result<&'a [ibv_wc]> {
        let poll = self.context.0.ops.poll_cq.ok_or(ErrorKind::Unsupported)?;
        let limit = room.len().try_into().unwrap_or(c_int::MAX);
        // SAFETY: The queue lives, and `room` has at least `limit` entries.
        let count = unsafe { poll(self.cq.as_ptr(), limit, room.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| Error::other("cannot poll the CQ"))?;
        Ok(&room[..count])
    }

    /// Takes one completion, good or bad, or fails with `TimedOut`.
    pub fn wait(&self, timeout: Duration) -> Result<ibv_wc> {
        let start = Instant::now();
        loop {
            if let [completion] = self.poll(&mut [ibv_wc::default()])? {
                return Ok(*completion);
            }
            if start.elapsed() > timeout {
                return Err(ErrorKind::TimedOut.into());
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// An RC queue pair. Peers may read and write through it.
pub struct QueuePair {
    qp: Object<ibv_qp>,
    cq: CompletionQueue,
    _pd: ProtectionDomain,
}

impl QueuePair {
    /// Creates a QP whose two queues have `depth` entries each, and complete on `cq`.
    pub fn new(pd: &ProtectionDomain, cq: &CompletionQueue, depth: u32) -> Result<Self> {
        let mut attributes = ibv_qp_init_attr {
            send_cq: cq.cq.as_ptr(),
            recv_cq: cq.cq.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: The PD and the CQ outlive the QP.
        let qp =
            unsafe { Object::new(ibv_create_qp(pd.as_ptr(), &mut attributes), ibv_destroy_qp) };
        Ok(Self {
            qp: qp?,
            cq: cq.clone(),
            _pd: pd.clone(),
        })
    }

    /// Two QPs of `pd` that are connected to each other on `port`, each with a CQ of its own.
    pub fn loopback(pd: &ProtectionDomain, port: &Port, depth: u16) -> Result<[Self; 2]> {
        let create = || {
            let cq = CompletionQueue::new(pd.context(), depth.saturating_mul(2))?;
            Self::new(pd, &cq, depth.into())
        };
        let (one, other) = (create()?, create()?);
        one.connect(port, &port.as_peer(), other.number())?;
        other.connect(port, &port.as_peer(), one.number())?;
        Ok([one, other])
    }

    /// The number that the peer needs for [`QueuePair::connect`].
    pub fn number(&self) -> u32 {
        self.qp.qp_num
    }

    /// Where its requests complete.
    pub fn cq(&self) -> &CompletionQueue {
        &self.cq
    }

    /// Takes a new QP to RTS, with the QP `number` of `peer` as its other end.
    pub fn connect(&self, port: &Port, peer: &Peer, number: u32) -> Result<()> {
        self.connect_with_timeout(port, peer, number, ACK_TIMEOUT)
    }

    /// The same, with an ACK timeout of 4.096 µs × 2^`timeout`.
    pub fn connect_with_timeout(
        &self,
        port: &Port,
        peer: &Peer,
        number: u32,
        timeout: u8,
    ) -> Result<()> {
        let mut attributes = ibv_qp_attr {
            port_num: port.number,
            qp_access_flags: raw::ACCESS_REMOTE_WRITE | raw::ACCESS_REMOTE_READ,
            path_mtu: port.mtu.min(peer.mtu) as ibv_mtu,
            dest_qp_num: number,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: RNR_DELAY,
            timeout,
            retry_cnt: RETRIES,
            rnr_retry: RNR_RETRY_FOR_EVER,
            ..Default::default()
        };
        let address = &mut attributes.ah_attr;
        address.port_num = port.number;
        address.dlid = peer.lid.unwrap_or(0);
        address.is_global = port.lid.is_none().into();
        address.grh.dgid.raw = peer.gid.octets();
        address.grh.sgid_index = port.gid_index;
        address.grh.hop_limit = u8::MAX;

        let init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let responder = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let requester = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        for (state, mask) in [
            (IBV_QPS_INIT, init),
            (IBV_QPS_RTR, path | responder),
            (IBV_QPS_RTS, retries | requester),
        ] {
            attributes.qp_state = state;
            let mask = (mask | IBV_QP_STATE) as c_int;
            // SAFETY: The QP lives, and the attributes hold no pointers.
            check(unsafe { ibv_modify_qp(self.qp.as_ptr(), &mut attributes, mask) })?;
        }
        Ok(())
    }

    /// Posts one request to the send queue.
    pub fn post(&self, work: &Work) -> Result<()> {
        // SAFETY: The request stands alone, and points at a segment that is borrowed.
        unsafe { self.post_send(&work.request()) }
    }

    /// Posts a chain to the send queue.
    pub fn post_chain(&self, chain: &SendChain) -> Result<()> {
        let first = chain.requests.first().ok_or(ErrorKind::InvalidInput)?;
        // SAFETY: A chain owns all that its requests point at.
        unsafe { self.post_send(first) }
    }

    /// Posts one receive into `local`.
    pub fn post_receive(&self, id: u64, mut local: Segment) -> Result<()> {
        let request = ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: &mut local,
            num_sge: 1,
        };
        // SAFETY: The request stands alone, and points at a local variable.
        unsafe { self.post_recv(&request) }
    }

    /// Posts a chain to the receive queue.
    pub fn post_receives(&self, chain: &ReceiveChain) -> Result<()> {
        let first = chain.0.first().ok_or(ErrorKind::InvalidInput)?;
        // SAFETY: A chain owns all that its requests point at.
        unsafe { self.post_recv(first) }
    }

    /// # Safety
    ///
    /// The links and segment lists from `first` on must be valid for reading.
    unsafe fn post_send(&self, first: *const ibv_send_wr) -> Result<()> {
        let post = self.operations().post_send.ok_or(ErrorKind::Unsupported)?;
        // SAFETY: The library only reads requests, and the device touches only registered memory.
        check(unsafe { post(self.qp.as_ptr(), first.cast_mut(), &mut null_mut()) })
    }

    /// # Safety
    ///
    /// As for `post_send`.
    unsafe fn post_recv(&self, first: *const ibv_recv_wr) -> Result<()> {
        let post = self.operations().post_recv.ok_or(ErrorKind::Unsupported)?;
        // SAFETY: As in `post_send`.
        check(unsafe { post(self.qp.as_ptr(), first.cast_mut(), &mut null_mut()) })
    }

    fn operations(&self) -> &ibv_context_ops {
        &self.cq.context.0.ops
    }
}
