//! Credentials in what belay records. The patterns have unit tests.

use belay_tests::World;

use crate::assert_has;

#[test]
fn no_record_has_a_value_that_a_prompt_a_command_its_output_or_a_label_assigns() {
    let world = World::new();
    world.write("project/.env", "SMTP=FAKE6\n");
    world.track();
    let steps = [
        r#"echo 'const db = { apiKey: "FAKE2" }' > config.js"#,
        r#"python3 -c "print({'api_key': 'FAKE3', 'max_tokens': 4096})"; seq 2000"#,
        "grep -Hn apiKey config.js",
        "cat .env",
    ];
    world.work("log in with password: FAKE1", &steps, "The clientSecret := \"FAKE4\" is set.");
    world.run("exec -- cat config.js .env");
    world.run("checkpoint --label API_KEY=FAKE5");
    let lines = [
        "log export",
        "trace export --format json",
        "run report app-run-1",
        "checkpoint ls",
        "step show 2",
        "step show 5",
    ];
    let records = lines.map(|line| world.run(line)).concat();
    assert!(!records.contains("FAKE"), "{records}");
    assert_has(&records, "'max_tokens': 4096");
    world.sh("! cat ../store/*.db* | grep -a FAKE");
    world.run("rewind --to API_KEY=FAKE5 --dry-run");
}
