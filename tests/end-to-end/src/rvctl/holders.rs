// SPDX-License-Identifier: GPL-2.0

//! Who pins memory, and who holds the module.

use super::{
    Node, expect,
    json::{each, parse},
    monitoring::{await_screen, checked_metrics, shows_as_text},
    node::{COMMAND_SHOWN, OWNER},
    programs::{Program, SlurmRank},
};
use crate::shell::{Output, Undo, as_user, eventually, run};
use serde_json::json;

const USER_LIMIT: &str = "/sys/module/rv/parameters/mr_user_limit";

pub fn totals(node: &mut Node) {
    node.need_no_job();
    run(&format!("echo 48 >{USER_LIMIT}"));
    let _limit = Undo(&["n1"], format!("echo 0 >{USER_LIMIT}"));
    let in_job = SlurmRank::start(node, 21, "alone 192.0.2.1");
    let _in_user_mode = SlurmRank::start(node, 22, "cache 192.0.2.1");
    let other = Program::start(node, "rv-small-job alone 192.0.2.1");
    other.await_line("^ready$");
    let holder = Program::start(node, "sleep 1000 </dev/rv");

    let held = "^the module is held by 3 ranks and 1 other file$";
    let status = eventually("rvctl status", |status| status.count(held) > 0);
    let refusal = "1  [0-9]+[sm] ago: register: EINVAL: .* 2097152$";
    status
        .prints(&format!(r"^  job [0-9]+ \(Slurm 21\) of {OWNER} "))
        .prints(&format!("^ +0 +{} +{refusal}", in_job.program.pid()))
        .prints("^pinned host memory, up to 48.0M for each user$")
        .prints(&format!("^ +{OWNER} +[0-9]+ +21 +rxe0 +1 +64.0K$"))
        .prints(&format!("^ +{OWNER} +- +22 +rxe0 +1 +64.0K$"))
        .prints(&format!("^ +{OWNER} +all +128K$"))
        .prints("^ +root +all +64.0K$")
        .prints(&format!("^ +{} +root +open ", holder.pid()));
    shows_as_text(&status, [COMMAND_SHOWN]);

    let owner = format!(r#"user="{OWNER}",uid="{OWNER}""#);
    let job = |id, slurm_job| {
        format!(
            r#"^rv_job_pinned_bytes\{{device="rxe0",rv_job="{id}",slurm_job="{slurm_job}",{owner}\}} 65536$"#
        )
    };
    checked_metrics()
        .prints(&job("[0-9]+", 21))
        .prints(&job("", 22))
        .prints(&format!(r"^rv_user_pinned_bytes\{{{owner}\}} 131072$"))
        .prints("^rv_user_pinned_limit_bytes 50331648$");

    let status = |prefix: &str, options: &str| {
        parse(&run(&format!("{prefix} rvctl status --json {options}")).text)
    };
    let of_root = status("", "--user root");
    let files = &of_root["open_files"];
    assert_eq!(each(files, "pid"), json!([other.pid(), holder.pid()]));
    let id = &of_root["devices"][0]["jobs"][0]["id"];
    let of_job = status("", &format!("--job {id}"));
    assert_eq!(each(&of_job["devices"][0]["jobs"], "id"), json!([id]));
    assert_eq!(of_job["devices"][0]["user_mode_ranks"], json!([]));
    let of_owner = status(&as_user(OWNER), "");
    assert_eq!(each(&of_owner["users"], "pinned_bytes"), json!([131_072]));
    assert_eq!(each(&of_owner["open_files"], "uid"), json!([OWNER, OWNER]));
    expect(2, "there is no such user", "rvctl status --user no-one");
}

pub fn top_across_a_reload(node: &mut Node) {
    node.need_no_job();
    run("tmux -L reload -f /dev/null new-session -d -x 80 -y 24 'rvctl top' >/dev/null 2>&1");
    let _terminal = Undo(&["n1"], "tmux -L reload kill-server".into());
    await_screen("reload", "Jobs: 0");
    // A reading may be under way.
    eventually("rmmod rv", Output::succeeded);
    {
        let _reload = Undo(&["n1"], "insmod $RV_MODULE".into());
        await_screen("reload", "^the rv module is not loaded");
    }
    let _job = Program::start(node, "rv-small-job alone 192.0.2.1");
    await_screen("reload", "Ranks: 1 ").prints("rv-small-job");
}
