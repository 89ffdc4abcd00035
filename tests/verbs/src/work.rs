// SPDX-License-Identifier: GPL-2.0

//! Work requests, alone and in chains that are built once and posted many times.

use crate::sys::*;

/// Local memory: an address, a length and an lkey.
pub type Segment = ibv_sge;

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

/// What a request on the send queue does.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Operation {
    Send,
    Read(Remote),
    Write(Remote),
    WriteWithImmediate(Remote, u32),
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Work {
    pub id: u64,
    pub operation: Operation,
    pub local: Segment,
    /// Whether success gives a completion. Failure always does.
    pub signalled: bool,
}

impl Work {
    /// A signalled request with ID 0.
    pub fn new(operation: Operation, local: Segment) -> Self {
        Self {
            id: 0,
            operation,
            local,
            signalled: true,
        }
    }

    /// The library's form, which points at `self.local`.
    pub(crate) fn request(&self) -> ibv_send_wr {
        let (opcode, remote, immediate) = match self.operation {
            Operation::Send => (IBV_WR_SEND, None, 0),
            Operation::Read(remote) => (IBV_WR_RDMA_READ, Some(remote), 0),
            Operation::Write(remote) => (IBV_WR_RDMA_WRITE, Some(remote), 0),
            Operation::WriteWithImmediate(remote, value) => {
                (IBV_WR_RDMA_WRITE_WITH_IMM, Some(remote), value)
            }
        };
        let mut request = ibv_send_wr {
            wr_id: self.id,
            sg_list: (&raw const self.local).cast_mut(),
            num_sge: 1,
            opcode,
            send_flags: if self.signalled { IBV_SEND_SIGNALED } else { 0 },
            ..Default::default()
        };
        request.__bindgen_anon_1.imm_data = immediate.to_be();
        if let Some(Remote { addr, rkey }) = remote {
            request.wr.rdma.remote_addr = addr;
            request.wr.rdma.rkey = rkey;
        }
        request
    }
}

/// Requests that one call posts to the send queue.
pub struct SendChain {
    pub(crate) requests: Vec<ibv_send_wr>,
    _segments: Vec<Work>,
}

impl SendChain {
    /// Links the requests in order.
    pub fn new(work: Vec<Work>) -> Self {
        let mut requests: Vec<_> = work.iter().map(Work::request).collect();
        link(&mut requests, |request| &mut request.next);
        Self {
            requests,
            _segments: work,
        }
    }
}

/// Receives without a buffer, as writes with immediate data need, that one call posts.
pub struct ReceiveChain(pub(crate) Vec<ibv_recv_wr>);

impl ReceiveChain {
    /// A chain of `count` receives.
    pub fn new(count: usize) -> Self {
        let mut requests = vec![ibv_recv_wr::default(); count];
        link(&mut requests, |request| &mut request.next);
        Self(requests)
    }
}

fn link<T>(requests: &mut [T], next: impl Fn(&mut T) -> &mut *mut T) {
    let mut following = std::ptr::null_mut();
    for request in requests.iter_mut().rev() {
        *next(request) = following;
        following = request;
    }
}
