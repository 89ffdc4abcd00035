// SPDX-License-Identifier: GPL-2.0

//! What two nodes say to each other through the CM: private data, parameters and roles.
//!
//! Integers are little-endian. Decoders take bytes from the wire, of any length and content.
//! `docs/protocol.md` has the layouts.

use core::cmp::Ordering;

/// The QP's retry count. The reference asks for 7, which rxe takes as "for ever".
pub(crate) const RETRY_COUNT: u8 = 6;
/// The QP's RNR retry count: without limit.
pub(crate) const RNR_RETRY_COUNT: u8 = 7;
/// The local and remote CM response timeout, as an exponent: about half a second.
pub(crate) const CM_RESPONSE_TIMEOUT: u8 = 17;
/// How often the CM resends a message.
pub(crate) const MAX_CM_RETRIES: u8 = 15;
/// Feature bit: the sender can take and give credits.
pub(crate) const FEATURE_CREDITS: u32 = 1 << 0;
/// Feature bit: the sender names its ranks that are behind, and heeds those that the peer names.
pub(crate) const FEATURE_BARRIER: u32 = 1 << 1;

/// One bit for each `rv_index`, modulo 64.
pub(crate) type RankBits = u64;

const MAGIC: u64 = 0x0012_5550_534d_2121;
const VERSION: u32 = 2;
const BLOCK_TAG: [u8; 4] = *b"RVFB";
const BLOCK_VERSION: u8 = 1;
const BLOCK_LEN: usize = 16;
/// The same with the ranks that follow it under [`FEATURE_BARRIER`].
const LONG_BLOCK_LEN: usize = BLOCK_LEN + size_of::<RankBits>();
const REQ_BLOCK_AT: usize = 40;
const REP_BLOCK_AT: usize = 16;
const FAREWELL_LEN: usize = 24;
const MAX_JOB_KEY_LEN: usize = 16;

// Reject codes of the InfiniBand specification.
const CM_REJ_TIMEOUT: u16 = 4;
const CM_REJ_STALE_CONN: u16 = 10;
const CM_REJ_INVALID_GID: u16 = 12;
const CM_REJ_NO_RESPONDER_RESOURCES: u16 = 27;
const CM_REJ_CONSUMER_DEFINED: u16 = 28;

fn read<const N: usize>(data: &[u8], at: usize) -> Option<[u8; N]> {
    data.get(at..)?.first_chunk().copied()
}

fn write(data: &mut [u8], at: usize, field: &[u8]) {
    for (to, from) in data.iter_mut().skip(at).zip(field) {
        *to = *from;
    }
}

/// Returns a message of zeros behind the magic number and version.
fn blank<const N: usize>() -> [u8; N] {
    let mut data = [0; N];
    write(&mut data, 0, &MAGIC.to_le_bytes());
    write(&mut data, 8, &VERSION.to_le_bytes());
    data
}

/// Returns the version of a message that has the right magic number.
fn version(data: &[u8]) -> Option<u32> {
    if read(data, 0)? != MAGIC.to_le_bytes() {
        return None;
    }
    read(data, 8).map(u32::from_le_bytes)
}

/// Which end of a connection a node is. The lower address is the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// Sends the REQ.
    Client,
    /// Listens for it.
    Server,
}

impl Role {
    /// Returns the local role, given both GIDs or both addresses, or `None` if they are equal.
    pub(crate) fn between<T: Ord>(local: T, remote: T) -> Option<Self> {
        match local.cmp(&remote) {
            Ordering::Less => Some(Self::Server),
            Ordering::Equal => None,
            Ordering::Greater => Some(Self::Client),
        }
    }
}

/// A job key. Two are equal if their lengths and the bytes within them are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct JobKey {
    len: u8,
    /// Zero past `len`.
    bytes: [u8; MAX_JOB_KEY_LEN],
}

impl JobKey {
    /// Takes the first `len` of `bytes`. Returns `None` if `len` is above 16.
    pub(crate) fn new(bytes: &[u8; MAX_JOB_KEY_LEN], len: u8) -> Option<Self> {
        let mut key = Self {
            len,
            bytes: [0; MAX_JOB_KEY_LEN],
        };
        write(&mut key.bytes, 0, bytes.get(..usize::from(len))?);
        Some(key)
    }
}

/// What one end offers in the tail of its REQ or REP. The reference sends none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FeatureBlock {
    /// `FEATURE_*` bits. Unknown ones are ignored.
    pub(crate) features: u32,
    /// The job's lanes per connection.
    pub(crate) num_conn: u8,
    /// The job's bits of immediate data that select a file.
    pub(crate) index_bits: u8,
    /// How many writes the other end may send before the first grant.
    pub(crate) credit_window: u16,
    /// The ranks for which events of the lane's earlier QPs are still held.
    pub(crate) ranks_behind: RankBits,
}

impl FeatureBlock {
    fn encode(&self) -> [u8; LONG_BLOCK_LEN] {
        let mut data = [0; LONG_BLOCK_LEN];
        let counts = [BLOCK_VERSION, self.num_conn, self.index_bits];
        write(&mut data, 0, &BLOCK_TAG);
        write(&mut data, 4, &counts);
        write(&mut data, 8, &self.features.to_le_bytes());
        write(&mut data, 12, &self.credit_window.to_le_bytes());
        write(&mut data, BLOCK_LEN, &self.ranks_behind.to_le_bytes());
        data
    }

    fn decode(message: &[u8], at: usize) -> Option<Self> {
        let data: [u8; BLOCK_LEN] = read(message, at)?;
        let [version, num_conn, index_bits] = read(&data, 4)?;
        // Later versions keep these fields in place.
        if read(&data, 0)? != BLOCK_TAG || version < BLOCK_VERSION {
            return None;
        }
        let features = u32::from_le_bytes(read(&data, 8)?);
        Some(Self {
            ranks_behind: match features & FEATURE_BARRIER {
                0 => 0,
                _ => u64::from_le_bytes(read(message, at + BLOCK_LEN)?),
            },
            features,
            num_conn,
            index_bits,
            credit_window: u16::from_le_bytes(read(&data, 12)?),
        })
    }

    fn offers_credits(&self) -> bool {
        self.features & FEATURE_CREDITS != 0 && self.credit_window != 0
    }
}

/// What holds on a lane for one connection. The default is the reference's behaviour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Agreement {
    /// The peer's credit window, if credits are in force. They hold both ways or not at all.
    pub(crate) send_window: Option<u16>,
    /// The peer's ranks that are behind, if both ends keep the barrier for each rank.
    pub(crate) ranks_behind: Option<RankBits>,
}

/// A setting that the two ends must share, and do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mismatch {
    /// Its name in ATTACH.
    pub(crate) field: &'static str,
    /// Its value here.
    pub(crate) local: u8,
    /// Its value at the peer.
    pub(crate) peer: u8,
}

/// Settles what two ends' blocks amount to. Both ends come to the same result.
pub(crate) fn agree(
    local: Option<FeatureBlock>,
    peer: Option<FeatureBlock>,
) -> Result<Agreement, Mismatch> {
    let (Some(ours), Some(theirs)) = (local, peer) else {
        return Ok(Agreement::default());
    };
    for (field, local, peer) in [
        ("num_conn", ours.num_conn, theirs.num_conn),
        ("index_bits", ours.index_bits, theirs.index_bits),
    ] {
        if local != peer {
            return Err(Mismatch { field, local, peer });
        }
    }
    let credits = ours.offers_credits() && theirs.offers_credits();
    // The notice that they have caught up travels as a grant does.
    let barrier = credits && ours.features & theirs.features & FEATURE_BARRIER != 0;
    Ok(Agreement {
        ranks_behind: barrier.then_some(theirs.ranks_behind),
        send_window: credits.then_some(theirs.credit_window),
    })
}

/// The private data of a REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Req {
    /// The lane's number.
    pub(crate) index: u8,
    /// The job's key.
    pub(crate) job_key: JobKey,
    /// The job's user.
    pub(crate) uid: u32,
    /// The client's offer.
    pub(crate) block: Option<FeatureBlock>,
}

impl Req {
    /// Returns the bytes to send.
    pub(crate) fn encode(&self) -> [u8; REQ_BLOCK_AT + LONG_BLOCK_LEN] {
        let mut data = blank();
        write(&mut data, 14, &[self.index, self.job_key.len]);
        write(&mut data, 16, &self.job_key.bytes);
        write(&mut data, 32, &self.uid.to_le_bytes());
        if let Some(block) = self.block {
            write(&mut data, REQ_BLOCK_AT, &block.encode());
        }
        data
    }

    /// Returns `None` for a REQ to reject with [`RejReason::InvalidReq`].
    pub(crate) fn decode(data: &[u8]) -> Option<Self> {
        if version(data)? < VERSION {
            return None;
        }
        let [index, key_len] = read(data, 14)?;
        Some(Self {
            index,
            job_key: JobKey::new(&read(data, 16)?, key_len)?,
            uid: u32::from_le_bytes(read(data, 32)?),
            block: FeatureBlock::decode(data, REQ_BLOCK_AT),
        })
    }
}

/// The private data of a REP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rep {
    /// The server's offer, made only in answer to a REQ that had one.
    pub(crate) block: Option<FeatureBlock>,
}

impl Rep {
    /// Returns the bytes to send.
    pub(crate) fn encode(&self) -> [u8; REP_BLOCK_AT + LONG_BLOCK_LEN] {
        let mut data = blank();
        if let Some(block) = self.block {
            write(&mut data, REP_BLOCK_AT, &block.encode());
        }
        data
    }

    /// Returns `None` for an invalid REP.
    pub(crate) fn decode(data: &[u8]) -> Option<Self> {
        (version(data)? == VERSION).then(|| Self {
            block: FeatureBlock::decode(data, REP_BLOCK_AT),
        })
    }
}

/// Why a REJ was sent. It affects only the peer's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RejReason {
    /// The REQ is malformed.
    InvalidReq = 1,
    /// The REP is malformed.
    InvalidRep = 2,
    /// No job, connection or lane matches.
    NoLane = 3,
    /// The parameters or the path differ.
    Mismatch = 4,
    /// The sender could not go on.
    LocalFailure = 5,
    /// The lane is in ERROR.
    LaneFailed = 6,
    /// The sender is getting ready to reconnect.
    Reconnecting = 7,
    /// The sender is still disconnecting.
    Disconnecting = 8,
    /// The sender is the client.
    NotServer = 9,
    /// The recovery deadline passed.
    Deadline = 10,
}

impl RejReason {
    const ALL: [Self; 10] = [
        Self::InvalidReq,
        Self::InvalidRep,
        Self::NoLane,
        Self::Mismatch,
        Self::LocalFailure,
        Self::LaneFailed,
        Self::Reconnecting,
        Self::Disconnecting,
        Self::NotServer,
        Self::Deadline,
    ];

    /// Returns the `enum ib_cm_rej_reason` to send it with.
    pub(crate) fn cm_code(self) -> u16 {
        match self {
            Self::LocalFailure => CM_REJ_NO_RESPONDER_RESOURCES,
            Self::Deadline => CM_REJ_TIMEOUT,
            _ => CM_REJ_CONSUMER_DEFINED,
        }
    }
}

/// Why a DREQ was sent. It affects only the peer's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum DreqReason {
    /// A normal close.
    Close = 1,
    /// The RTU was unexpected, or the move to RTS failed.
    BadRtu = 2,
    /// The sender could not go on.
    LocalFailure = 3,
    /// The QP failed.
    QpError = 4,
    /// A CQ or the device failed.
    CqError = 5,
    /// The recovery deadline passed.
    Deadline = 6,
}

impl DreqReason {
    const ALL: [Self; 6] = [
        Self::Close,
        Self::BadRtu,
        Self::LocalFailure,
        Self::QpError,
        Self::CqError,
        Self::Deadline,
    ];
}

/// Encodes the layout that REJ and DREQ share.
fn encode_farewell(reason: u32, recoverable: bool) -> [u8; FAREWELL_LEN] {
    let mut data = blank();
    write(&mut data, 12, &reason.to_le_bytes());
    write(&mut data, 16, &[recoverable.into()]);
    data
}

fn decode_farewell(data: &[u8]) -> Option<(u32, bool)> {
    if version(data)? != VERSION {
        return None;
    }
    Some((u32::from_le_bytes(read(data, 12)?), read(data, 16)? != [0]))
}

/// A REJ as received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rej {
    /// The reason, if it gave one that we know.
    pub(crate) reason: Option<RejReason>,
    /// Whether another attempt may succeed.
    pub(crate) recoverable: bool,
}

impl Rej {
    /// Returns the private data of a REJ.
    pub(crate) fn encode(reason: RejReason, recoverable: bool) -> [u8; FAREWELL_LEN] {
        encode_farewell(reason as u32, recoverable)
    }

    /// Judges a REJ by its private data or, if it has none, by its `enum ib_cm_rej_reason`.
    pub(crate) fn decode(cm_code: u16, data: &[u8]) -> Self {
        if let Some((code, recoverable)) = decode_farewell(data) {
            return Self {
                reason: RejReason::ALL.into_iter().find(|r| *r as u32 == code),
                recoverable,
            };
        }
        // The peer's CM speaks for itself when an ID is destroyed, a QP number is reused or it has
        // no route back. None of that says that the peer's lane is gone.
        let transient = matches!(
            cm_code,
            CM_REJ_TIMEOUT | CM_REJ_STALE_CONN | CM_REJ_INVALID_GID | CM_REJ_CONSUMER_DEFINED
        );
        Self {
            reason: None,
            recoverable: transient && data.iter().take(FAREWELL_LEN).all(|byte| *byte == 0),
        }
    }
}

/// A DREQ as received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dreq {
    /// The reason, if it is one that we know.
    pub(crate) reason: Option<DreqReason>,
    /// Whether the sender is willing to reconnect.
    pub(crate) recoverable: bool,
}

impl Dreq {
    /// Returns the private data of a DREQ.
    pub(crate) fn encode(reason: DreqReason, recoverable: bool) -> [u8; FAREWELL_LEN] {
        encode_farewell(reason as u32, recoverable)
    }

    /// Judges a DREQ. One without valid private data is a normal close.
    pub(crate) fn decode(data: &[u8]) -> Self {
        let (code, recoverable) =
            decode_farewell(data).unwrap_or((DreqReason::Close as u32, false));
        Self {
            reason: DreqReason::ALL.into_iter().find(|r| *r as u32 == code),
            recoverable,
        }
    }
}
