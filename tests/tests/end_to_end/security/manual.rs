//! Runs the commands of `docs/security.md` as written, except for their ports.

use std::fs;
use std::path::Path;
use std::process::Command;

use esker_tests::{Port, Process, assert_has, tools};
use tempfile::TempDir;

#[tokio::test]
async fn the_security_pages_commands_set_up_a_secured_cluster() {
    let page = fs::read_to_string(tools::source("../docs/security.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let mut script = format!("trap 'kill $(jobs -p); wait' EXIT\n{}", blocks.collect::<String>());
    let mut ports = Vec::new();
    for number in
        [19092, 19093, 19644].into_iter().flat_map(|base| [0, 10000, 20000].map(|it| base + it))
    {
        let port = ports.push_mut(Port::reserve());
        script = script.replace(
            &format!("127.0.0.1:{number}"),
            &format!("127.0.0.1\0:{}", port.to_string().rsplit(':').next().unwrap()),
        );
    }
    let (esker, directory) = (tools::esker(), TempDir::new().unwrap());
    let folder = Path::new(esker.get_program()).parent().unwrap().display();
    let mut shell = Command::new("bash");
    shell
        .env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()))
        .env("NO_PROXY", "127.0.0.1");
    let script = script.replace('\0', "");
    let printed = Process::run(shell.current_dir(&directory).args(["-euc", &script]), "").await;
    for expected in
        ["first order\n", "the ACLs do not allow this", "\"name\":\"shop.orders\"", "\"denial\""]
    {
        assert_has(&printed, expected);
    }
}
