// SPDX-License-Identifier: GPL-2.0

//! Runs stateright over a model, either to prove its properties or to see one fail.

use std::fmt::Debug;
use std::hash::Hash;

use stateright::{Checker, HasDiscoveries, Model};

/// Visits every state of `model`, and panics with a trace if a property does not hold.
pub(crate) fn verify<M>(name: &str, model: M)
where
    M: Model + Send + Sync + 'static,
    M::State: Debug + Hash + Send + Sync + Clone + PartialEq,
    M::Action: Debug + Clone + PartialEq,
{
    let checker = model
        .checker()
        .finish_when(HasDiscoveries::AnyFailures)
        .spawn_dfs()
        .join();
    for (property, path) in checker.discoveries() {
        if checker.discovery_classification(property).to_string() == "counterexample" {
            panic!("{name}: '{property}' fails: {path}{:#?}", path.last_state());
        }
    }
    checker.assert_properties();
    println!("{name}: {} states", checker.unique_state_count());
}

/// Panics unless some run of `model` breaks `property`.
pub(crate) fn refute<M>(property: &'static str, model: M)
where
    M: Model + Send + Sync + 'static,
    M::State: Debug + Hash + Send + Sync + Clone + PartialEq,
    M::Action: Debug + Clone + PartialEq,
{
    let checker = model
        .checker()
        .finish_when(HasDiscoveries::AnyOf([property].into()))
        .spawn_bfs()
        .join();
    checker.assert_any_discovery(property);
}

/// Picks the larger of two bounds if `RV_SOAK` is set.
pub(crate) fn bound<T>(usual: T, soak: T) -> T {
    match std::env::var_os("RV_SOAK") {
        Some(_) => soak,
        None => usual,
    }
}
