// SPDX-License-Identifier: GPL-2.0

//! KUnit tests of the handle table.

use super::{SlotId, Storage, Table};
use kernel::prelude::*;

/// Inserts as the driver does, growing the table first if it asks for that.
fn insert(table: &mut Table<u32>, value: u32) -> Result<(u64, SlotId)> {
    if let Some(slots) = table.storage_needed() {
        drop(table.grow(Storage::new(slots)?));
    }
    table.insert(value).map_err(|_| ENOSPC)
}

fn value_of(table: &Table<u32>, handle: u64) -> Option<u32> {
    table.find(handle).map(|(_, value)| *value)
}

#[kunit_tests(rv_table)]
mod cases {
    use super::*;

    #[test]
    fn a_full_table_hands_the_value_back() -> Result {
        let mut table = Table::default();
        assert_eq!(table.insert(7), Err(7));
        let (_, first) = insert(&mut table, 0)?;
        while table.storage_needed().is_none() {
            assert!(table.insert(1).is_ok());
        }
        assert_eq!(table.insert(8), Err(8));

        table.remove(first);
        assert_eq!(table.storage_needed(), None);
        assert!(table.insert(9).is_ok());
        Ok(())
    }

    #[test]
    fn handles_outlast_growth() -> Result {
        let mut table = Table::default();
        let mut entries = KVec::new();
        for value in 0..1000 {
            entries.push(insert(&mut table, value)?, GFP_KERNEL)?;
        }
        for (value, (handle, slot)) in (0..).zip(entries) {
            assert_eq!(table.find(handle), Some((slot, &value)));
            assert_eq!(table.get(slot), Some((handle, &value)));
        }
        Ok(())
    }

    #[test]
    fn a_stale_handle_misses_the_next_value_of_its_slot() -> Result {
        let mut table = Table::default();
        let (stale, slot) = insert(&mut table, 1)?;
        assert_eq!(table.remove(slot), Some(1));
        assert_eq!(value_of(&table, stale), None);

        let (fresh, reused) = insert(&mut table, 2)?;
        assert_eq!(reused, slot);
        assert_eq!(value_of(&table, stale), None);
        assert_eq!(value_of(&table, fresh), Some(2));
        Ok(())
    }

    #[test]
    fn a_made_up_handle_finds_nothing() -> Result {
        let mut table = Table::default();
        let (handle, _) = insert(&mut table, 1)?;
        for made_up in [0, 1 << 32, handle + 1, handle + (1 << 32), u64::MAX] {
            assert_eq!(value_of(&table, made_up), None);
        }
        Ok(())
    }

    #[test]
    fn a_slot_that_is_removed_twice_is_reused_once() -> Result {
        let mut table = Table::default();
        let (_, slot) = insert(&mut table, 1)?;
        assert_eq!(table.remove(slot), Some(1));
        assert_eq!(table.remove(slot), None);
        insert(&mut table, 2)?;
        insert(&mut table, 3)?;
        assert!(table.into_values().eq([2, 3]));
        Ok(())
    }

    /// Two threads may both allocate for a table that they found full.
    #[test]
    fn storage_that_comes_too_late_changes_nothing() -> Result {
        let mut table = Table::default();
        for value in 0..20 {
            insert(&mut table, value)?;
        }
        drop(table.grow(Storage::new(8)?));
        assert!(table.into_values().eq(0..20));
        Ok(())
    }
}
