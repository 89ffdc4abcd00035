// SPDX-License-Identifier: GPL-2.0

//! The safe interface of the client crate.

use super::prelude::*;
use crate::fixture::system::pinned_bytes;
use rv::{Buffer, Connection, Endpoint, Errno, Event, Status, Write};
use std::{sync::Arc, time::Duration};

pub const TESTS: &[Test] = tests![
    write_carries_its_range_tag_and_id,
    invalid_writes_are_refused,
    write_keeps_its_source_alive,
    batch_reports_its_accepted_prefix,
    waiting_times_out_or_is_woken,
    failed_write_can_be_traced,
    eviction_revokes_a_key,
    dropped_connection_can_be_made_again,
    closes_with_its_last_user,
    errors_say_what_failed,
];

pub struct Node {
    pub endpoint: Endpoint,
    pub connection: Connection,
}

impl Node {
    pub fn event(&self) -> Event {
        self.endpoint.wait_event(Some(PATIENCE)).unwrap().unwrap()
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        match self.event() {
            Event::Sent { status, .. } => status,
            other => panic!("{other:?}"),
        }
    }
}

/// A sender and a receiver, with one lane between them.
fn nodes(env: &Env) -> [Node; 2] {
    let config = changed(env.new_job(), |job| job.lanes = 1);
    connect([0, 1].map(|i| Endpoint::open(&env.ports[i], &config).unwrap()))
}

pub fn connect(endpoints: [Endpoint; 2]) -> [Node; 2] {
    let nodes = [0, 1].map(|i| Node {
        connection: endpoints[i]
            .create_connection(&endpoints[1 - i].port().as_peer())
            .unwrap(),
        endpoint: endpoints[i].clone(),
    });
    for node in &nodes {
        node.connection.connect().unwrap();
    }
    for node in &nodes {
        node.connection.wait_connected(PATIENCE).unwrap();
    }
    nodes
}

/// Runs `body` with two nodes, a write of "0123456789" between them, and the buffer that it is for.
fn with_write(env: &Env, body: impl FnOnce(&Node, &Node, Write<'_>, &Buffer)) {
    let [sender, receiver] = &nodes(env);
    let (message, inbox) = (Arc::new(*b"0123456789"), Buffer::new(16).unwrap());
    let source = sender.endpoint.register(&message).unwrap();
    let exposed = receiver.endpoint.expose(&inbox).unwrap();
    let write = Write::new(&sender.connection, &source, exposed.remote());
    body(sender, receiver, write, &inbox);
}

fn write_carries_its_range_tag_and_id(env: &Env) {
    with_write(env, |sender, receiver, mut write, inbox| {
        let tag = sender.endpoint.max_tag();
        (write.range, write.tag, write.id) = (2..5, tag, u64::MAX);
        write.destination = write.destination.slice(1..16).unwrap();
        assert_fields!(sender.endpoint.post(&write).unwrap(), lane: 0, connection_count: 1);
        let sent = Event::Sent {
            connection: sender.connection.id(),
            id: u64::MAX,
            len: 3,
            status: Status::SUCCESS,
        };
        assert_eq!(sender.event(), sent);
        let connection = receiver.connection.id();
        assert_eq!(
            receiver.event(),
            Event::Received {
                connection,
                tag,
                len: 3
            }
        );
        assert_holds(inbox, 0, b"\x00234\x00");
    });
}

fn invalid_writes_are_refused(env: &Env) {
    with_write(env, |sender, receiver, write, inbox| {
        let foreign = receiver.endpoint.register(inbox).unwrap();
        let mut writes = vec![write; 6];
        writes[0].range.end += 1;
        writes[1].range.start = 11;
        writes[2].destination.len = 9;
        writes[3].tag = sender.endpoint.max_tag() + 1;
        writes[4].source = &foreign;
        writes[5].connection = &receiver.connection;
        for write in &writes {
            assert_eq!(
                sender.endpoint.post(write).unwrap_err().errno(),
                Errno::EINVAL
            );
        }
        assert_fields!(sender.connection.stats(None).unwrap(), post_write: 0);
    });
}

fn write_keeps_its_source_alive(env: &Env) {
    with_write(env, |sender, _, write, inbox| {
        let message = Arc::new(vec![7; 16]);
        let watcher = Arc::downgrade(&message);
        let source = sender.endpoint.register(&message).unwrap();
        let write = Write::new(write.connection, &source, write.destination);
        sender.endpoint.post(&write).unwrap();
        drop(source);
        drop(message);
        assert_ne!(watcher.strong_count(), 0);
        assert_eq!(sender.status(), Status::SUCCESS);
        assert_eq!(watcher.strong_count(), 0);
        assert_holds(inbox, 0, &[7; 16]);
    });
}

fn batch_reports_its_accepted_prefix(env: &Env) {
    with_write(env, |sender, _, write, _| {
        let mut writes = Vec::from_iter((0..5).map(|id| Write {
            id,
            ..write.clone()
        }));
        assert_eq!(sender.endpoint.post_batch(&[]), Default::default());
        assert_eq!(sender.endpoint.post_batch(&writes[..2]).refused, None);
        writes[4].tag = u32::MAX;
        for (rest, accepted) in [(&writes[2..], 2), (&writes[4..], 0)] {
            let batch = sender.endpoint.post_batch(rest);
            assert_eq!(
                (batch.posted.len(), batch.refused.unwrap().errno()),
                (accepted, Errno::EINVAL)
            );
        }
        for expected in 0..4 {
            assert!(matches!(sender.event(), Event::Sent { id, .. } if id == expected));
        }

        // More than one call can take, and far more than the lane can.
        let batch = sender.endpoint.post_batch(&vec![write; 2000]);
        assert!(batch.refused.unwrap().is_retryable());
        for _ in batch.posted {
            assert_eq!(sender.status(), Status::SUCCESS);
        }
        assert_eq!(sender.endpoint.try_event(), None);
    });
}

fn waiting_times_out_or_is_woken(env: &Env) {
    with_write(env, |sender, receiver, write, _| {
        let endpoint = &receiver.endpoint;
        assert_eq!(
            endpoint.wait_event(Some(Duration::from_millis(10))),
            Ok(None)
        );
        let event = wake(
            || endpoint.wait_event(None),
            || _ = sender.endpoint.post(&write),
        );
        assert!(matches!(event, Ok(Some(Event::Received { len: 10, .. }))));
    });
}

/// The steps under "Failed writes" in the crate's documentation.
fn failed_write_can_be_traced(env: &Env) {
    with_write(env, |sender, receiver, mut write, _| {
        write.tag = 1;
        let good = sender.endpoint.post(&write).unwrap();
        assert_eq!(sender.status(), Status::SUCCESS);
        assert_eq!(sender.connection.has_recovered(good), Ok(false));

        write.tag = 2;
        write.destination.key ^= 0x80;
        let bad = sender.endpoint.post(&write).unwrap();
        assert!(!sender.status().is_success());
        wait_until("recovery", || sender.connection.has_recovered(bad).unwrap());
        assert_eq!(
            [1, 2].map(|tag| receiver.endpoint.has_unread(tag)),
            [true, false]
        );
    });
}

fn eviction_revokes_a_key(env: &Env) {
    with_write(env, |sender, receiver, mut write, _| {
        let inbox = Buffer::new(16).unwrap();
        let exposed = receiver.endpoint.expose(&inbox).unwrap();
        write.destination = exposed.remote();
        assert_eq!(receiver.endpoint.evict(&inbox), Ok(0));
        drop(exposed);
        assert_eq!(receiver.endpoint.evict(&inbox), Ok(1));
        sender.endpoint.post(&write).unwrap();
        assert!(!sender.status().is_success());
        assert_holds(&inbox, 0, &[0; 16]);
    });
}

fn dropped_connection_can_be_made_again(env: &Env) {
    env.require(RV_CAP_CONN_RELEASE);
    let [first, second] = nodes(env);
    let old = first.connection.id();
    drop(first.connection);
    wait_until("the failure", || second.connection.is_connected().is_err());
    second.connection.release().unwrap();
    let [first, _] = connect([first.endpoint, second.endpoint]);
    assert_ne!(first.connection.id(), old);
}

fn closes_with_its_last_user(env: &Env) {
    let endpoint = Endpoint::open(&env.ports[0], &env.new_job()).unwrap();
    let buffer = pages(1);
    let exposed = endpoint.expose(&buffer).unwrap();
    drop(endpoint);
    assert_eq!(pinned_bytes(), PAGE);
    drop(exposed);
    assert_eq!(pinned_bytes(), 0);
}

fn errors_say_what_failed(env: &Env) {
    let ([low, high], config) = (&env.ports, env.new_job());
    let text = |result: rv::Result<()>| result.unwrap_err().to_string();
    let unknown = changed(low.clone(), |port| port.device.push('~'));
    let error = text(Endpoint::open(&unknown, &config).map(drop));
    assert!(
        error.starts_with("cannot attach to the device: ENODEV"),
        "{error}"
    );
    let error = text(Endpoint::open(low, &Config::new(&[0; 17])).map(drop));
    assert!(
        error.starts_with("cannot use these settings: EINVAL"),
        "{error}"
    );

    let endpoint = Endpoint::open(low, &config).unwrap();
    let connection = endpoint.create_connection(&high.as_peer()).unwrap();
    let error = text(connection.wait_connected(Duration::from_millis(5)));
    assert!(error.starts_with("cannot connect: ETIMEDOUT"), "{error}");
}
