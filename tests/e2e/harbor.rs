//! Tasks in Harbor's format.

use belay_tests::{Outcome, World};
use serde_json::{Value, json};

use crate::{assert_has, assert_refused, fields};

const READ_ALIKE: [&str; 9] = [
    "",
    "version = '1.0'\n[metadata]\ndifficulty = 'hard'\n[agent]\ntimeout_sec = 900\n[environment]\nmemory = '8G'\nstorage = '1.5g'\ncpus = 0.5\ngpus = 0",
    "schema_version = '1.4'\nartifacts = ['/app/out']\n[task]\nname = 'org/name'\n[solution.env]\nA = 'b'\n[environment]\ndocker_image = 'a/b:1'\nworkdir = '/app'\nos = 'Linux'",
    "[environment]\nmemory = '2G'\nmemory_mb = 2048\nstorage_mb = '512'\ncpus = 2\nbuild_timeout_sec = 1200\nallow_internet = false\n[verifier]\nnetwork_mode = 'public'",
    "[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = [' Example.TEST.', '*.example.test', '192.0.2.0/24']\n[agent]\nnetwork_mode = 'no-network'\nuser = 1000",
    "[environment]\nnetwork_mode = 'no-network'\nallow_internet = true\n[agent]\nnetwork_mode = 'allowlist'",
    "[environment.env]\nA = '${A}'\nB = '${B:-b}'\n[verifier]\nuser = 'judge'\ntimeout_sec = 1.5\nenvironment_mode = 'shared'\nenv = { C = 'c' }",
    "[environment.healthcheck]\ncommand = 'test -e ready'",
    "[environment.healthcheck]\ncommand = 'true'\ninterval_sec = 1\ntimeout_sec = 2.5\nstart_period_sec = 9\nstart_interval_sec = 0.5\nretries = 7",
];
const WRONG: [&str; 6] = [
    "[environment]\nmemory = '8 gigabytes'",
    "[environment]\nmemory = '1G'\nmemory_mb = 512",
    "[environment]\ncpus = inf",
    "[environment.healthcheck]\nretries = 1",
    "[agent]\nallowed_hosts = []",
    "[verifier]\nnetwork_mode = 'public'\nallowed_hosts = ['example.test']",
];
/// Harbor takes each of these, and belay must refuse it by that name.
const REFUSED: [(&str, &str); 7] = [
    ("[environment]\ngpus = 1", "environment.gpus"),
    ("[environment]\nos = 'linux'\ntpu = { type = 'v4', topology = '2x2' }", "environment.tpu"),
    ("[[environment.mcp_servers]]\nname = 'a'\nurl = 'http://a'", "environment.mcp_servers"),
    ("[environment]\nskills_dir = '/skills'", "environment.skills_dir"),
    ("[verifier]\nenvironment_mode = 'separate'", "verifier.environment_mode"),
    ("[verifier.environment]\ndocker_image = 'a'", "verifier.environment"),
    ("[[verifier.collect]]\ncommand = 'true'\nservice = 'db'", "verifier.collect.service"),
];

fn task(world: &World, name: &str, files: &[(&str, &str)]) {
    let usual = [
        ("instruction.md", "<!-- a CANARY -->\r\n\r\n# Do it\r\nNow.\r\n"),
        ("tests/test.sh", ""),
        ("task.toml", ""),
    ];
    usual
        .iter()
        .chain(files)
        .for_each(|(path, text)| world.write(&format!("project/tasks/{name}/{path}"), text));
}

#[test]
fn tasks_are_read_as_harbor_reads_them_or_refused_by_name() {
    let world = World::new().with_harbor();
    let all =
        Vec::from_iter(READ_ALIKE.into_iter().chain(WRONG).chain(REFUSED.map(|(settings, _)| settings)));
    for (index, settings) in all.iter().enumerate() {
        let file = if settings.contains("a/b:1") { "environment/setup.sh" } else { "environment/Dockerfile" };
        task(
            &world,
            &format!("set/{index:02}"),
            &[("task.toml", settings), (file, ""), ("environment/setup.sh", "")],
        );
    }
    let directories = (0..all.len()).map(|index| format!("tasks/set/{index:02}"));
    let harbors = Outcome::of(
        world.command("python3").args(["-c", include_str!("scripts/harbor_reads.py")]).args(directories),
    );
    let harbors: Vec<Value> = serde_json::from_str(&harbors.succeeded("Harbor")).unwrap();
    let ours = world.try_run("--json eval tasks --dry-run");
    let (code, ours): (_, Value) = (ours.code, ours.stdout.parse().unwrap());
    assert_eq!((code, ours["tasks"].as_array().unwrap().len()), (1, READ_ALIKE.len()), "{ours}");
    for (index, (settings, theirs)) in all.iter().zip(&harbors).enumerate() {
        assert_eq!(theirs.is_null(), WRONG.contains(settings), "{settings}");
        let fields = theirs.as_object().into_iter().flatten().filter(|_| index < READ_ALIKE.len());
        fields
            .for_each(|(name, value)| assert_eq!(&ours["tasks"][index][name], value, "{name} of {settings}"));
    }
    let reasons = fields(&ours["refused"], &["reason"]);
    REFUSED
        .iter()
        .zip(&reasons[WRONG.len()..])
        .for_each(|((_, name), reason)| assert_has(reason, &format!("{name} cannot be honoured")));

    for (file, why) in [
        (("environment/docker-compose.yaml", ""), "docker-compose.yaml cannot be honoured"),
        (("task.toml", "[[steps]]\nname = 'one'"), "[[steps]] cannot be honoured"),
        (("tests/test.sh", "#!/bin/sh\r\n"), "Windows line ends"),
        (("tests/test.sh", "\u{feff}#!/bin/sh\n"), "byte order mark"),
        (("environment/Containerfile", ""), "name it Dockerfile"),
        (("task.toml", "[verifier.env]\nKEY = '${JUDGE_KEY}'"), "needs your variable JUDGE_KEY"),
        (("task.toml", "[environment.env]\nLOOT = '${HOME}'"), "whether to give the tasks your HOME"),
    ] {
        world.sh("rm -r tasks");
        task(&world, "one", &[file]);
        assert_refused(&world, "eval tasks/one -- true", why);
    }
}

/// The entry point and the health check agree on a file, and the verifier says who it is and what it sees.
#[test]
fn a_task_with_only_a_dockerfile_runs_with_codex() {
    let mut world = World::with_image().with_agents().isolated();
    let storage = format!(
        "[storage]\ndriver = 'vfs'\ngraphroot = {:?}\nrunroot = {:?}",
        world.path("tmp/images"),
        world.path("tmp/run")
    );
    world.write("storage.conf", storage);
    world.set("CONTAINERS_STORAGE_CONF", world.path("storage.conf").to_str().unwrap());
    world.set("DOCKER_HOST", &format!("unix://{}", world.path("no-engine").display()));
    world.set("BUILDAH_ISOLATION", "chroot");
    world.set("GREETING", "hello");
    let dockerfile = r#"FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install -s /bin; mkdir -p /etc /root; echo root:x:0:0::/root:/bin/sh > /etc/passwd; echo judge:x:7:7::/home/judge:/bin/sh >> /etc/passwd"]
WORKDIR /app
ENTRYPOINT ["sh", "-c", "sleep 1; echo $WORD > ready; exec \"$@\"", "sh"]
COPY codex /bin/
"#;
    let settings = "version = '1.0'\n[environment]\nmemory = '1G'\ncpus = 0.5\nnetwork_mode = 'no-network'\nenv = { WORD = '${GREETING}' }
        healthcheck = { command = 'test -s ready', interval_sec = 0.2, retries = 300 }
        [agent]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['192.0.2.1']\n[verifier]\nuser = 'judge'\nenv = { WHO = '${NOBODY:-world}' }";
    let verifier = r#"echo $(id -un) $HOME $WHO $(cat answer); cd /logs/verifier; echo 0 > reward.txt; echo '{"reward": 1}' > reward.json"#;
    task(
        &world,
        "greet",
        &[
            ("task.toml", settings),
            ("environment/Dockerfile", dockerfile),
            ("environment/setup.sh", "exit 1"),
            ("tests/test.sh", verifier),
        ],
    );
    world.sh("cp /bin/busybox $(find ../node_modules/@openai/ -type f -name codex) tasks/greet/environment");

    let _model = crate::real_agents::model(&world, &json!([{"run": "cp ready answer"}]));
    let _relay = belay_tests::Background(
        world
            .command("socat")
            .args(["TCP-LISTEN:8702,bind=192.0.2.1,fork", "TCP:127.0.0.1:8701"])
            .spawn()
            .unwrap(),
    );
    world.write(".codex/config.toml", "model = 'gpt-5.5'\nmodel_provider = 'own'\nmodel_providers.own = { name = 'scripted', base_url = 'http://192.0.2.1:8702/v1' }\n");
    let result = world.json("eval tasks -y -- codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox {instruction}");
    assert_eq!(
        fields(&result["tasks"][0]["trials"], &["outcome", "verifier_output"]),
        ["passed judge /home/judge world hello"],
        "{result}"
    );
    assert_has(&world.read("heard.jsonl.last"), r"# Do it\nNow.");
    assert_eq!(world.sh("ls -A ../store/built"), "");
}
