//! A reviewer's jobs in the dashboard, on a real pty. Each is done with no more keys than the manual says.

use belay_tests::{Background, Terminal, World};
use serde_json::json;

use crate::{assert_has, fields};

const SIZE: (u16, u16) = (120, 35);
const ENTER: &str = "\r";

/// An agent's two runs. Step 1 has two hunks, step 3 breaks `check`, and step 5 is that check's failure.
fn world() -> World {
    let world = World::new();
    world.sh("seq -f 'line %g' 30 > app.py; echo 'TAX = 20' > tax.py; echo 'grep -q 20 tax.py' > check");
    world.track();
    let agent = world.conversation("one");
    agent.prompt("add coupons");
    agent.run("sed -i 's/^line 3$/wanted/; s/^line 20$/unwanted\\nalso unwanted/' app.py");
    agent.write("coupon.py", "SPRING = 10\n");
    agent.prompt("tidy up");
    agent.run("sed -i s/20/2/ tax.py");
    agent.run("sed -i '1i import tax' app.py");
    let printed = format!("\x1b[31mFAILED\x1b[0m test_tax\n{}1 failed\n", "detail\n".repeat(80));
    agent.begin("pytest").end_with(json!(printed));
    agent.stop();
    world
}

/// Opens the dashboard with the cursor on the row that has `row`.
fn open(world: &World, row: &str) -> Terminal {
    let terminal = Terminal::open(world, &[], SIZE);
    terminal
        .see(&["Timeline"])
        .see(&["now"])
        .press(&format!("g/{row}\r"))
        .see(&[&format!(" /{row}"), "next"])
        .see(&["▌", row])
        .press("\x1b")
        .see_no(&format!(" /{row}"));
    terminal
}

/// Opens step 1, with the cursor on its second hunk.
fn open_on_hunk(world: &World) -> Terminal {
    let terminal = open(world, "unwanted");
    terminal.see(&["+ wanted"]).press(ENTER).see(&["▌", "+ wanted"]).press("n").see(&["▌", "+ unwanted"]);
    terminal
}

#[test]
fn a_failed_commands_output_is_shown_in_colour_with_no_key() {
    let world = world();
    let terminal = open(&world, "pytest");
    terminal.see(&["✗", "pytest", "failed"]).see(&["1 failed"]).see_no("test_tax").press("e");
    let (column, row) = terminal.locate(&["FAILED test_tax"]);
    assert_eq!(terminal.screen().cell(row as u16, column as u16).unwrap().fgcolor(), vt100::Color::Idx(1));
    terminal.press("Ffailed\r").see(&["only failed"]).see_no("coupon.py");
}

#[test]
fn the_output_of_a_running_command_grows_and_the_live_row_lists_its_process() {
    let world = World::new();
    world.track();
    world.sh("mkfifo ../go");
    let _exec = Background(
        world
            .belay(["exec", "--", "sh", "-c", "echo one; cat ../go"])
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    let terminal = Terminal::open(&world, &[], SIZE);
    terminal.see(&["▶", "echo one"]).press("gj").see(&["│ one "]).see(&["▶ live"]);
    terminal
        .press("g")
        .see(&["No file changed"])
        .press("]]")
        .see(&["PID", "PORTS"])
        .see(&[" 1 ", "  cat ../go"])
        .press("[[j");
    world.sh("echo two > ../go");
    terminal.see(&["│ two "]).see_no("▶ live");
}

#[test]
fn two_keys_take_back_a_middle_step_and_the_cursor_stays() {
    let world = world();
    let terminal = open(&world, "s/20/2/");
    terminal
        .press("u")
        .see(&["[x] tax.py"])
        .press(ENTER)
        .see(&["took back"])
        .see(&["▌", "s/20/2/", "undone"]);
    assert_eq!(world.sh("cat tax.py; head -n 1 app.py"), "TAX = 20\nimport tax\n");
}

#[test]
fn two_keys_drop_a_hunk_and_selected_lines_and_a_file_go_back_too() {
    let world = world();
    let terminal = open_on_hunk(&world);
    let lines = || world.sh("grep -e wanted -e 'line 20' -e import app.py").replace('\n', ",");
    terminal.press("u").see(&["removes", "unwanted"]).press(ENTER).see(&["took back 2 lines at app.py:20"]);
    assert_eq!(lines(), "import tax,wanted,line 20,");
    terminal
        .press("U")
        .see(&["brought back"])
        .press("jvu")
        .see(&["removes", "also unwanted"])
        .press(ENTER)
        .see(&["took back 1 line"]);
    assert_eq!(lines(), "import tax,wanted,unwanted,");
    terminal
        .press("U")
        .see(&["brought back"])
        .press("gu")
        .see(&["only app.py of step 1"])
        .press(ENTER)
        .see(&["took back"]);
    assert_eq!(lines(), "import tax,line 20,");
    assert_has(&world.conversation("one").news(), "Changed by this: app.py");
}

#[test]
fn a_conflict_shows_both_sides_and_is_settled_in_the_dialog() {
    let world = world();
    world.sh("sed -i s/^wanted/mine/ app.py");
    let terminal = open(&world, "unwanted");
    terminal
        .press("Xnot this way")
        .see(&["Reject app-run-2"])
        .see(&["mine", "│", "line 3"])
        .see(&["note › not this way"]);
    terminal
        .see(&["[x] app.py", "conflict"])
        .press("\t")
        .see(&["[ ] app.py"])
        .see(&["enter reject"])
        .press(ENTER)
        .see(&["add coupons", "rejected"]);
    assert_eq!(world.sh("grep -c -e mine -e unwanted app.py; ls coupon.py || true"), "3\n");
    assert_eq!(world.json("run show app-run-2")["decision_note"], "not this way");
}

#[test]
fn a_file_that_is_open_is_replaced_once_that_is_ticked() {
    let world = World::new();
    world.sh("echo old > held");
    world.track();
    world.run("exec -- sh -c 'echo new > held'");
    let _writer = Background(belay_tests::started(
        world.command("sh").args(["-c", "exec 3<>held; echo ready; exec sleep 600"]),
    ));
    let terminal = open(&world, "echo new");
    terminal
        .press("u")
        .see(&["[ ] replace files that are open"])
        .press("\x1b[A\t")
        .see(&["enter undo"])
        .press(ENTER)
        .see(&["took back"]);
    assert_eq!(world.sh("cat held"), "old\n");
}

#[test]
fn one_key_opens_all_that_a_prompt_changed() {
    let world = world();
    open(&world, "add coupons")
        .press(ENTER)
        .see(&["▌", "+ wanted"])
        .press("G")
        .see(&["▌", "+ SPRING = 10"])
        .see(&["M app.py"]);
}

#[test]
fn one_key_shows_what_is_new_since_the_last_look_or_since_a_file_was_viewed() {
    let world = world();
    let mut terminal = open(&world, "now");
    terminal.see(&["4 new"]).press("i").see(&["▌", "+ import tax"]).press("m").see(&["M app.py", "viewed"]);
    belay_tests::eventually(
        || "the mark".to_owned(),
        || (world.sh("sqlite3 ../store/catalog.db 'SELECT count(*) FROM viewed'") == "1\n").then_some(()),
    );
    world.conversation("one").run("echo later >> app.py");
    terminal
        .see(&["new since you viewed it", "+1 "])
        .press("g")
        .see(&["+ later"])
        .see_no("+ wanted")
        // The live diff can show the edit before the timeline has its step, which would then still be new.
        .see(&["@", "#6"])
        .press("q");
    assert_eq!(terminal.finish(), Some(0));
    world.conversation("one").run("echo newest > notes");
    open(&world, "now").see(&["1 new"]).press("i").see(&["+ newest"]).see(&["Files 1 "]);
}

#[test]
fn one_key_names_the_step_and_the_prompt_of_a_line() {
    let world = world();
    let terminal = open(&world, "import tax");
    terminal
        .see(&["+ import tax"])
        .press(ENTER)
        .press("b")
        .see(&["#1 claude add coupons", "wanted"])
        .see(&["▌#4 claude tidy up"]);
    terminal.press("jjj").see(&["▌#1"]).press(ENTER).see(&["step 1, claude"]).see(&["+ unwanted"]);
}

#[test]
fn two_keys_tell_the_agent_about_a_line() {
    let world = world();
    let terminal = open_on_hunk(&world);
    terminal.press("#remove this\r").see(&["┃ remove this", "not sent yet"]);
    assert_has(&world.conversation("one").heard(), r"app.py:21\n| unwanted\nremove this");
    terminal
        .see(&["┃ remove this", "(sent)"])
        .press("j#")
        .see(&["Edit the comment"])
        .press("\x15\r")
        .see_no("remove this");
    assert_eq!(world.json("comment ls"), json!([]));
}

#[test]
fn one_key_opens_the_line_in_the_editor_which_gets_the_keyboard() {
    let mut world = world();
    world.write("editor", "echo \"editing $1\"; read -r text; sed -i \"${1#+}s/.*/$text/\" \"$2\"");
    world.set("EDITOR", "sh ~/editor");
    let terminal = open_on_hunk(&world);
    terminal
        .press("O")
        .see(&["editing +21"])
        .press("quite right\r")
        .see(&["Timeline"])
        .press("2g")
        .see(&["+ quite right"]);
    world.sh("mkdir lib; mv app.py lib/moved.py; sed -i 1d lib/moved.py");
    let terminal = open_on_hunk(&world);
    terminal
        .press("O")
        .see(&["editing +20"])
        .press("unwanted\r")
        .see(&["Timeline"])
        .press("u")
        .see(&["enter undo"])
        .see(&["removes"])
        .press(ENTER)
        .see(&["took back"]);
    assert_eq!(world.sh("sed -n 20,21p lib/moved.py"), "line 20\nline 21\n");
}

#[test]
fn two_keys_find_the_step_that_broke_the_tests_and_the_check_is_remembered() {
    let world = world();
    let mut terminal = open(&world, "coupon.py");
    terminal.press("Ksh check\r").see(&["the check passes at"]).see(&["coupon.py", "✓check"]).press("q");
    assert_eq!(terminal.finish(), Some(0));
    let terminal = open(&world, "now");
    terminal
        .press("B")
        .see(&["$ › sh check"])
        .press(ENTER)
        .see(&["step 3", "broke the check"])
        .see(&["▌", "s/20/2/", "✗check"]);
}

#[test]
fn a_shell_opens_in_the_past_and_the_dashboard_comes_back() {
    let world = world();
    let terminal = open(&world, "coupon.py");
    terminal
        .press("!")
        .see(&["This is a copy of app-ckpt-2"])
        .press("cat tax.py; rm app.py\r")
        .see(&["TAX = 20"])
        .press("exit\r")
        .see(&["Timeline"]);
    assert_eq!(fields(&world.json("diff @ now")["files"], &["path"]), [""; 0]);
}

#[test]
fn a_file_on_a_machines_disk_is_edited_and_taken_back() {
    let mut world = crate::machine::machine();
    world.write("editor", "echo edited >> \"$2\"");
    world.set("EDITOR", "sh ~/editor");
    world.inside("web", "echo old > /etc/app.conf");
    world.run("exec web -- sh -c 'echo new > /etc/app.conf'");
    let terminal = open(&world, "echo new");
    terminal.see(&["+ new"]).press(ENTER).see(&["▌", "+ new"]).press("O").see(&["edit /etc/app.conf"]);
    assert_eq!(world.inside("web", "cat /etc/app.conf"), "new\nedited");
    terminal.press("gu").see(&["reverts", "/etc/app.conf"]).press(ENTER).see(&["restored /etc/app.conf"]);
    assert_eq!(world.inside("web", "cat /etc/app.conf"), "old");
}
