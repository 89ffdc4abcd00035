// SPDX-License-Identifier: GPL-2.0

//! What NetPIPE and HPC Challenge say of their own data.

use crate::shell::matching;

/// The last size that passed the integrity check, if none failed.
pub fn netpipe_largest_size(log: &str) -> Result<u64, &'static str> {
    if !matching(log, "(?i)integrity check failed").is_empty() {
        return Err("NetPIPE found wrong data");
    }
    let last = matching(log, "Integrity check passed").pop();
    let size = last.and_then(|line| line.split_whitespace().nth(1)?.parse().ok());
    size.ok_or("NetPIPE checked nothing")
}

/// The lines of the report that are worth showing.
pub fn hpcc_results(report: &str) -> Vec<&str> {
    let summary = "^(Success|CommWorldProcs|HPL_RnormI|PTRANS_residual|MPI.*_(Errors|maxErr))=";
    matching(report, &format!("{summary}|tests completed and"))
}

pub fn check_hpcc(report: &str) -> Result<(), String> {
    let required = [
        "^Success=1$",
        "^CommWorldProcs=4$",
        "^MPIRandomAccess_Errors=0$",
        "^MPIRandomAccess_LCG_Errors=0$",
        "[1-9][0-9]* tests completed and passed",
    ];
    if let Some(line) = required.iter().find(|it| matching(report, it).is_empty()) {
        return Err(format!("the report lacks {line}"));
    }
    match matching(report, "FAILED|[1-9][0-9]* tests completed and failed").first() {
        Some(line) => Err(format!("a residual is too large: {line}")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn netpipe_must_check_something_and_find_nothing() {
        let passed = "  0:   16385 bytes      2 times -->  Integrity check passed\n  \
                      1:   24577 bytes      2 times -->  Integrity check passed\n";
        assert_eq!(netpipe_largest_size(passed), Ok(24577));
        assert!(netpipe_largest_size("Now starting the main loop").is_err());
        assert!(netpipe_largest_size(&format!("Integrity check failed\n{passed}")).is_err());
    }

    #[test]
    fn every_verdict_of_hpcc_counts() {
        let good = "    5 tests completed and passed residual checks.\n    \
                    0 tests completed and failed residual checks.\n\
                    ||Ax-b|| ...... PASSED\nSuccess=1\nCommWorldProcs=4\n\
                    MPIRandomAccess_LCG_Errors=0\nMPIRandomAccess_Errors=0\n";
        assert_eq!(check_hpcc(good), Ok(()));
        for (from, to) in [
            ("5 tests", "0 tests"),
            ("0 tests", "10 tests"),
            ("PASSED", "FAILED"),
            ("Success=1", "Success=0"),
            ("Procs=4", "Procs=40"),
            ("LCG_Errors=0", "LCG_Errors=1"),
            ("Access_Errors=0", "Access_Errors=1"),
        ] {
            assert!(check_hpcc(&good.replace(from, to)).is_err(), "{to}");
        }
    }
}
