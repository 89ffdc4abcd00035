// SPDX-License-Identifier: GPL-2.0

//! The steps that replace the loaded module.

use super::{Node, doctor::expect_healthy, expect};
use crate::shell::{Output, Undo, eventually, listens, read, run};

const VERBS_PORT: u16 = 18515;

/// The command under "Upgrading", as root would type it.
pub fn documented_reload() -> String {
    let page = read("docs/install.md");
    let section = page.lines().skip_while(|line| *line != "## Upgrading");
    let mut commands = section.filter(|line| line.starts_with("sudo "));
    commands.next().unwrap().replace("sudo ", "")
}

/// Whether the reload works or fails, it takes nothing but rv from the node.
pub fn leaves_verbs_working(node: &mut Node) {
    let reload = &documented_reload();
    let notice = run("scripts/which-rv $(uname -r)").text;
    assert!(notice.ends_with(&format!(": {reload}\n")), "{notice}");

    node.need_job();
    expect(1, "in use", reload);
    node.need_no_job();
    // With inode numbers, since even a failed modprobe brings back the modules that rv needs.
    let other_modules = || run("ls -i /sys/module /dev/infiniband | grep -v ' rv$'").text;
    let before = other_modules();

    let original = format!("{}/whole.ko", node.directory);
    run(&format!(
        "mv $RV_MODULE {original} && head -c 4096 {original} >$RV_MODULE"
    ));
    let restore = Undo(&["n1"], format!("mv {original} $RV_MODULE && modprobe rv"));
    expect(1, "could not insert", reload);
    run("test ! -e /dev/rv");
    assert_eq!(other_modules(), before);
    use_verbs();

    drop(restore);
    run(reload);
    assert_eq!(other_modules(), before);
    use_verbs();
    expect_healthy();
}

fn use_verbs() {
    let ping_pong = format!("ibv_rc_pingpong -d rxe0 -g 1 -e -c -n 3 -p {VERBS_PORT}");
    run(&format!("{ping_pong} >/dev/null 2>&1 &"));
    eventually(&listens(VERBS_PORT), Output::succeeded);
    expect(0, "^3 iters", &format!("{ping_pong} n1"));
}
