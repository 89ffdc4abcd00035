// SPDX-License-Identifier: GPL-2.0

//! The wire format, against messages captured between two nodes that ran Intel's module.

use proptest::collection::vec;
use proptest::prelude::*;

use crate::wire::*;

const CAPTURE: &str = include_str!("../data/cm-messages.txt");
// Where private data starts in a MAD.
const REQ_DATA: usize = 164;
const REP_DATA: usize = 60;
const DREQ_DATA: usize = 36;

const HEADER: [u8; 12] = [0x21, 0x21, 0x4d, 0x53, 0x50, 0x55, 0x12, 0, 2, 0, 0, 0];
const CAPTURED_KEY: [u8; 16] = [0, 255, 0, 255, 0, 0, 0, 0, 0, 0, 0, 255, 0, 255, 0, 255];
const OFFER: FeatureBlock = FeatureBlock {
    features: FEATURE_CREDITS,
    num_conn: 4,
    index_bits: 9,
    credit_window: 239,
    ranks_behind: 0,
};
/// `OFFER`, as `docs/protocol.md` shows it.
const OFFER_BYTES: [u8; 16] = *b"RVFB\x01\x04\x09\x00\x01\x00\x00\x00\xef\x00\x00\x00";

/// Returns the captured MADs of one kind.
fn captured(kind: &str) -> Vec<Vec<u8>> {
    let mads = CAPTURE.split("\n\n").filter_map(|text| {
        let (title, hex) = text.split_once('\n')?;
        let hex: String = hex.split_whitespace().collect();
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        (title.split(' ').next() == Some(kind)).then(|| (0..512).step_by(2).map(byte).collect())
    });
    mads.collect()
}

fn padded(data: &[u8], len: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.resize(len, 0);
    data
}

fn patched(data: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut data = data.to_vec();
    data[at..at + bytes.len()].copy_from_slice(bytes);
    data
}

fn req(index: u8, block: Option<FeatureBlock>) -> Req {
    Req {
        index,
        job_key: JobKey::new(&CAPTURED_KEY, 16).unwrap(),
        uid: 0,
        block,
    }
}

#[test]
fn captured_reqs_match_both_ways() {
    let mads = captured("REQ");
    assert_eq!(mads.len(), 2);
    for (mad, index) in mads.iter().zip([1, 2]) {
        let data = &mad[REQ_DATA..];
        assert_eq!(Req::decode(data), Some(req(index, None)));
        assert_eq!(padded(&req(index, None).encode(), data.len()), data);
    }
}

#[test]
fn captured_rep_matches_both_ways() {
    let data = &captured("REP")[0][REP_DATA..];
    let rep = Rep { block: None };
    assert_eq!(Rep::decode(data), Some(rep));
    assert_eq!(padded(&rep.encode(), data.len()), data);
}

#[test]
fn captured_dreq_is_a_final_close() {
    let dreq = Dreq::decode(&captured("DREQ")[0][DREQ_DATA..]);
    assert_eq!(dreq.reason, Some(DreqReason::Close));
    assert!(!dreq.recoverable);
}

#[test]
fn cm_parameters_are_the_captured_ones_but_for_the_retry_count() {
    let mad = &captured("REQ")[0];
    assert_eq!(mad[67] >> 3, CM_RESPONSE_TIMEOUT);
    assert_eq!(mad[71] >> 3, CM_RESPONSE_TIMEOUT);
    assert_eq!(mad[71] & 7, RETRY_COUNT + 1);
    assert_eq!(mad[74] & 7, RNR_RETRY_COUNT);
    assert_eq!(mad[75] >> 4, MAX_CM_RETRIES);
}

#[test]
fn the_sender_of_the_captured_req_is_the_client() {
    let mad = &captured("REQ")[0];
    let sender: &[u8; 16] = mad[80..96].try_into().unwrap();
    let receiver: &[u8; 16] = mad[96..112].try_into().unwrap();
    assert_eq!(Role::between(sender, receiver), Some(Role::Client));
    assert_eq!(Role::between(receiver, sender), Some(Role::Server));
    assert_eq!(Role::between(sender, sender), None);
}

#[test]
fn addresses_compare_unsigned_and_in_network_order() {
    let (low, high) = (u128::MAX >> 1, 1u128 << 127);
    let role = Role::between(&low.to_be_bytes(), &high.to_be_bytes());
    assert_eq!(role, Some(Role::Server));
    assert_eq!(Role::between(1_u32, 1 << 31), Some(Role::Server));
    assert_eq!(Role::between(1 << 31, 1_u32), Some(Role::Client));
    assert_eq!(Role::between(7, 7), None);
}

#[test]
fn only_a_req_may_have_a_later_version() {
    for (version, req_is_good, others_are_good) in
        [(1, false, false), (2, true, true), (3, true, false)]
    {
        let with_version = |data: &[u8]| patched(data, 8, &[version]);
        let req = Req::decode(&with_version(&req(0, None).encode()));
        let rep = Rep::decode(&with_version(&Rep { block: None }.encode()));
        let rej = with_version(&Rej::encode(RejReason::Reconnecting, true));
        let dreq = with_version(&Dreq::encode(DreqReason::QpError, true));
        assert_eq!(req.is_some(), req_is_good);
        assert_eq!(rep.is_some(), others_are_good);
        assert_eq!(Rej::decode(28, &rej).recoverable, others_are_good);
        assert_eq!(Dreq::decode(&dreq).recoverable, others_are_good);
    }
}

#[test]
fn every_byte_of_the_magic_number_counts() {
    for at in 0..8 {
        let spoil = |data: &[u8]| patched(data, at, &[0xaa]);
        assert_eq!(Req::decode(&spoil(&req(0, None).encode())), None);
        assert_eq!(Rep::decode(&spoil(&Rep { block: None }.encode())), None);
        assert!(!Rej::decode(28, &spoil(&Rej::encode(RejReason::Reconnecting, true))).recoverable);
        assert!(!Dreq::decode(&spoil(&Dreq::encode(DreqReason::QpError, true))).recoverable);
    }
}

#[test]
fn a_job_key_is_its_length_and_the_bytes_within_it() {
    let data = req(0, None).encode();
    let key_of = |data: &[u8]| Req::decode(data).map(|req| req.job_key);
    let short = patched(&data, 15, &[2]);
    assert_eq!(key_of(&short), key_of(&patched(&short, 18, &[9])));
    assert_ne!(key_of(&short), key_of(&patched(&short, 17, &[9])));
    assert_ne!(key_of(&short), key_of(&patched(&short, 15, &[3])));
    assert_eq!(key_of(&patched(&data, 15, &[17])), None);
}

#[test]
fn the_uid_is_little_endian_and_padding_is_ignored() {
    let data = patched(&req(0, None).encode(), 12, &[0xff; 2]);
    let data = patched(&data, 32, &[4, 3, 2, 1, 0xff, 0xff, 0xff, 0xff]);
    let expected = Req {
        uid: 0x0102_0304,
        ..req(0, None)
    };
    assert_eq!(Req::decode(&data), Some(expected));
}

fn farewell(code: u8, recoverable: bool) -> Vec<u8> {
    let tail = [code, 0, 0, 0, recoverable.into()];
    padded(&[&HEADER[..], &tail].concat(), 24)
}

#[test]
fn rej_reasons_have_their_numbers_and_cm_codes() {
    use RejReason::*;
    for (reason, code, cm_code) in [
        (InvalidReq, 1, 28),
        (InvalidRep, 2, 28),
        (NoLane, 3, 28),
        (Mismatch, 4, 28),
        (LocalFailure, 5, 27),
        (LaneFailed, 6, 28),
        (Reconnecting, 7, 28),
        (Disconnecting, 8, 28),
        (NotServer, 9, 28),
        (Deadline, 10, 4),
    ] {
        assert_eq!(reason.cm_code(), cm_code);
        for recoverable in [false, true] {
            let data = farewell(code, recoverable);
            assert_eq!(Rej::encode(reason, recoverable), *data);
            let rej = Rej::decode(cm_code, &data);
            assert_eq!((rej.reason, rej.recoverable), (Some(reason), recoverable));
        }
    }
}

#[test]
fn dreq_reasons_have_their_numbers() {
    use DreqReason::*;
    let reasons = [Close, BadRtu, LocalFailure, QpError, CqError, Deadline];
    for (reason, code) in reasons.into_iter().zip(1..) {
        for recoverable in [false, true] {
            let data = farewell(code, recoverable);
            assert_eq!(Dreq::encode(reason, recoverable), *data);
            let dreq = Dreq::decode(&data);
            assert_eq!((dreq.reason, dreq.recoverable), (Some(reason), recoverable));
        }
    }
}

#[test]
fn an_unknown_reason_and_any_non_zero_flag_are_recoverable() {
    let data = patched(&farewell(99, false), 16, &[0x80]);
    let (rej, dreq) = (Rej::decode(28, &data), Dreq::decode(&data));
    assert_eq!((rej.reason, rej.recoverable), (None, true));
    assert_eq!((dreq.reason, dreq.recoverable), (None, true));
}

#[test]
fn few_rejs_from_the_cm_itself_are_retried() {
    let retried = (0..=u16::MAX).filter(|code| Rej::decode(*code, &[0; 148]).recoverable);
    assert_eq!(retried.collect::<Vec<_>>(), [4, 10, 12, 28]);
}

#[test]
fn the_block_changes_nothing_that_the_reference_reads() {
    let with_block = req(1, Some(OFFER)).encode();
    assert_eq!(with_block[..40], captured("REQ")[0][REQ_DATA..][..40]);
    assert_eq!(with_block[40..56], OFFER_BYTES);
    let with_block = Rep { block: Some(OFFER) }.encode();
    assert_eq!(with_block[..16], captured("REP")[0][REP_DATA..][..16]);
    assert_eq!(with_block[16..32], OFFER_BYTES);
}

#[test]
fn a_later_block_is_read_and_a_foreign_tail_is_not() {
    let data = padded(&req(0, Some(OFFER)).encode(), 92);
    let block_of = |data: &[u8]| Req::decode(data).unwrap().block;
    let later = patched(&patched(&data, 44, &[7]), 54, &[0xff; 38]);
    assert_eq!(block_of(&patched(&later, 47, &[0xff])), Some(OFFER));
    assert_eq!(block_of(&patched(&data, 44, &[0])), None);
    assert_eq!(block_of(&patched(&data, 40, b"X")), None);
}

/// Runs both halves of a negotiation over the wire, and returns each end's send window.
fn negotiate(client: Option<FeatureBlock>, server: Option<FeatureBlock>) -> [Option<u16>; 2] {
    let offered = Req::decode(&req(0, client).encode()).unwrap().block;
    let block = offered.and(server);
    let answered = Rep::decode(&Rep { block }.encode()).unwrap().block;
    [agree(client, answered), agree(server, offered)].map(|result| result.unwrap().send_window)
}

#[test]
fn credits_hold_both_ways_or_not_at_all() {
    let offer = |features, credit_window| {
        Some(FeatureBlock {
            features,
            credit_window,
            ..OFFER
        })
    };
    let kinds = [
        (None, None),
        (offer(0, 48), None),
        (offer(!FEATURE_CREDITS, 48), None),
        (offer(FEATURE_CREDITS, 0), None),
        (offer(FEATURE_CREDITS, 48), Some(48)),
        (offer(u32::MAX, 239), Some(239)),
    ];
    for (client, client_window) in kinds {
        for (server, server_window) in kinds {
            let expected = match (client_window, server_window) {
                (Some(_), Some(_)) => [server_window, client_window],
                _ => [None, None],
            };
            assert_eq!(negotiate(client, server), expected, "{client:?} {server:?}");
        }
    }
}

#[test]
fn ranks_are_named_behind_the_block_and_count_only_if_both_ends_heed_them() {
    let naming = FeatureBlock {
        ranks_behind: 1 << 63,
        features: FEATURE_CREDITS | FEATURE_BARRIER,
        ..OFFER
    };
    let data = req(0, Some(naming)).encode();
    assert_eq!((data.len(), data[63]), (64, 0x80));
    let behind = |ours, theirs| agree(Some(ours), Some(theirs)).unwrap().ranks_behind;
    assert_eq!(behind(naming, naming), Some(naming.ranks_behind));
    let no_credits = FeatureBlock {
        credit_window: 0,
        ..naming
    };
    for other in [OFFER, no_credits] {
        assert_eq!([behind(naming, other), behind(other, naming)], [None, None]);
    }
}

#[test]
fn a_mismatch_names_its_field() {
    let differing = |num_conn, index_bits| FeatureBlock {
        num_conn,
        index_bits,
        ..OFFER
    };
    for (theirs, field, local, peer) in [
        (differing(2, 9), "num_conn", 4, 2),
        (differing(4, 0), "index_bits", 9, 0),
    ] {
        let mismatch = Mismatch { field, local, peer };
        assert_eq!(agree(Some(OFFER), Some(theirs)), Err(mismatch));
        assert_eq!(agree(None, Some(theirs)), Ok(Agreement::default()));
    }
}

fn any_block() -> impl Strategy<Value = Option<FeatureBlock>> {
    let block = |(features, num_conn, index_bits, credit_window, ranks)| FeatureBlock {
        ranks_behind: if features & FEATURE_BARRIER != 0 {
            ranks
        } else {
            0
        },
        features,
        num_conn,
        index_bits,
        credit_window,
    };
    proptest::option::of(any::<(u32, u8, u8, u16, u64)>().prop_map(block))
}

proptest! {
    #[test]
    fn reqs_and_reps_survive_the_wire(
        (index, uid, key) in any::<(u8, u32, [u8; 16])>(),
        key_len in 0..=16u8,
        block in any_block(),
    ) {
        let req = Req { index, job_key: JobKey::new(&key, key_len).unwrap(), uid, block };
        prop_assert_eq!(Req::decode(&padded(&req.encode(), 92)), Some(req));
        let rep = Rep { block };
        prop_assert_eq!(Rep::decode(&padded(&rep.encode(), 196)), Some(rep));
    }

    #[test]
    fn noise_is_refused(data in vec(1..=u8::MAX, 1..256), cm_code in 0..40u16) {
        prop_assert_eq!(Req::decode(&data), None);
        prop_assert_eq!(Rep::decode(&data), None);
        prop_assert!(!Rej::decode(cm_code, &data).recoverable);
        prop_assert!(!Dreq::decode(&data).recoverable);
    }

    #[test]
    fn a_good_header_is_judged_by_what_follows(tail in vec(prop_oneof![0..20u8, any::<u8>()], 0..80)) {
        let data = [&HEADER[..], &tail].concat();
        let is_req = data.len() >= 36 && data[15] <= 16;
        prop_assert_eq!(Req::decode(&data).is_some(), is_req);
        prop_assert!(Rep::decode(&data).is_some());
        let recoverable = data.get(16).is_some_and(|flag| *flag != 0);
        prop_assert_eq!(Rej::decode(28, &data).recoverable, recoverable);
        prop_assert_eq!(Dreq::decode(&data).recoverable, recoverable);
    }

    #[test]
    fn a_truncated_block_is_no_block(block in any_block(), len in 36..56usize) {
        prop_assert_eq!(Req::decode(&req(0, block).encode()[..len]), Some(req(0, None)));
    }
}
