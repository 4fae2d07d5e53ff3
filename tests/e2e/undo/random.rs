//! Random histories of two agents, a user and an application, in a repository with worktrees and a live database.
//!
//! The model predicts nothing about git or SQLite. It notes the [`Facts`] that each step changed, and judges an undo
//! by those. `BELAY_ROUNDS` is the number of histories.

use std::collections::BTreeSet;

use belay_tests::{Application, Call, Conversation, Outcome, World};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::facts::{Facts, Key, Worktree};

const FILES: [&str; 3] = ["a.txt", "b.txt", "c.txt"];
/// In a command, `@` stands for a word that is used only once.
const COMMANDS: [(u32, &str); 24] = [
    (6, "git add -A; git commit -qm @ || true"),
    (2, "git commit -qam @ || true"),
    (1, "git commit -q --amend --allow-empty -m @"),
    (2, "git add -A"),
    (2, "git branch topic-@"),
    (1, "git tag -a v-@ -m @"),
    (2, "git switch -qc topic-@"),
    (2, "git switch -q main || git switch -q old || true"),
    (1, "git switch -q --detach"),
    (2, "git branch -D old $(git branch --list 'topic-*' --format='%(refname:short)') || true"),
    (3, "git stash push -qm @"),
    (2, "git stash pop -q || git reset -q --hard"),
    (1, "git stash drop -q || true"),
    (2, "git reset -q --hard HEAD~1 || true"),
    (1, "git reset -q HEAD~1 || true"),
    (1, "git reset -q --hard; git clean -qf"),
    (3, "git rebase -q side || git rebase --abort || true"),
    (2, "git worktree add -q ~/project/trees/@ -b tree-@"),
    (1, "for tree in trees/*; do git worktree remove --force $tree || true; done"),
    (2, "git gc -q --prune=now"),
    (2, "git reflog expire --expire=now --all; git gc -q --prune=now"),
    (1, "rm -f c.txt"),
    (1, "cp a.txt copy-@.txt"),
    (1, "for file in [ab].txt; do sed -i 3s/.*/@-$file/ $file || true; done"),
];
/// `#` stands for a digit.
const STATEMENTS: [&str; 3] = [
    "DELETE FROM orders WHERE id % 4 = #",
    "UPDATE orders SET note = '@' WHERE id % 4 = #",
    "INSERT INTO orders (note) VALUES ('@'), ('@')",
];

#[derive(Clone, Debug)]
enum Work {
    /// Sets a line of a file, with the agent's own tool or with `sed`.
    Edit {
        file: &'static str,
        line: usize,
        by_tool: bool,
    },
    Shell(&'static str),
    Sql(&'static str, u8),
}

/// What happens while a step runs.
#[derive(Clone, Copy, Debug)]
enum Meanwhile {
    Nothing,
    /// The other agent writes a file, from start to end.
    OtherWrites,
    /// The other agent begins to write a file, and is not done until the step is.
    OtherIsWriting,
    /// The application takes an order, if the step's line shows that this is not the step's doing.
    Order,
}

#[derive(Clone, Debug)]
enum Event {
    /// The second agent works in a nested worktree, if it has one to choose.
    Step {
        is_second: bool,
        place: Index,
        work: Work,
        meanwhile: Meanwhile,
    },
    /// In the project, or in a linked worktree beside it.
    User {
        is_beside: bool,
        work: Work,
    },
    Order,
    /// The application closes the database and opens it again.
    Restart,
    Undo {
        step: Index,
        is_redone: bool,
    },
}

fn work() -> impl Strategy<Value = Work> {
    let commands = Vec::from_iter(COMMANDS.iter().flat_map(|&(weight, line)| (0..weight).map(move |_| line)));
    prop_oneof![
        4 => (select(&FILES[..]), 0..3usize, any::<bool>())
            .prop_map(|(file, place, by_tool)| Work::Edit { file, line: 2 * place, by_tool }),
        6 => select(commands).prop_map(Work::Shell),
        2 => (select(&STATEMENTS[..]), 0..4u8).prop_map(|(sql, digit)| Work::Sql(sql, digit)),
    ]
}

fn undo() -> impl Strategy<Value = Event> {
    any::<(Index, bool)>().prop_map(|(step, is_redone)| Event::Undo { step, is_redone })
}

fn event() -> impl Strategy<Value = Event> {
    use Meanwhile::{Nothing, Order, OtherIsWriting, OtherWrites};
    let meanwhile =
        select(vec![Nothing, Nothing, Nothing, Nothing, Order, Order, OtherWrites, OtherIsWriting]);
    prop_oneof![
        24 => (any::<(bool, Index)>(), work(), meanwhile)
            .prop_map(|((is_second, place), work, meanwhile)| Event::Step { is_second, place, work, meanwhile }),
        8 => (any::<bool>(), work()).prop_map(|(is_beside, work)| Event::User { is_beside, work }),
        2 => Just(Event::Order),
        1 => Just(Event::Restart),
        4 => undo(),
    ]
}

/// What one step did.
struct Record {
    /// Its place among all steps, by when they began.
    order: usize,
    before: Facts,
    after: Facts,
}

struct Play<'a> {
    world: &'a World,
    agents: &'a [Conversation<'a>; 2],
    application: Application,
    facts: Facts,
    /// The steps that have not been undone.
    records: Vec<Record>,
    steps: usize,
    words: usize,
}

impl<'a> Play<'a> {
    /// Returns the facts as they were.
    fn look(&mut self) -> Facts {
        std::mem::replace(&mut self.facts, Facts::read(self.world, &mut self.application))
    }

    fn word(&mut self) -> String {
        self.words += 1;
        format!("w{}", self.words)
    }

    fn line(&mut self, work: &Work) -> String {
        let line = match work {
            Work::Edit { file, line, .. } => format!("sed -i {}s/.*/@/ {file} || true", line + 1),
            Work::Shell(line) => (*line).to_owned(),
            Work::Sql(sql, digit) => {
                format!("sqlite3 ~/project/app.db \"{}\"", sql.replace('#', &digit.to_string()))
            }
        };
        line.replace('@', &self.word())
    }

    fn order(&mut self) {
        let word = self.word();
        self.application.sql(&format!("INSERT INTO orders (note) VALUES ('{word}')"));
        self.look();
    }

    /// Also returns the step's place among all steps.
    fn begin(&mut self, agent: &'a Conversation<'a>, worktree: &Worktree, work: &Work) -> (usize, Call<'a>) {
        self.steps += 1;
        let call = match *work {
            Work::Edit { file, line, by_tool: true } => {
                let text = std::fs::read_to_string(self.world.path(worktree).join(file));
                let mut lines =
                    Vec::from_iter(text.unwrap_or_else(|_| fresh(file)).lines().map(str::to_owned));
                lines[line] = self.word();
                agent.begin_write(file, &(lines.join("\n") + "\n"))
            }
            _ => agent.begin(&self.line(work)),
        };
        (self.steps - 1, call)
    }

    fn perform(&mut self, (order, call): (usize, Call<'a>)) -> Call<'a> {
        let (call, before) = (call.perform(), self.look());
        self.records.push(Record { order, before, after: self.facts.clone() });
        call
    }

    fn begin_note(&mut self, agent: &'a Conversation<'a>) -> (usize, Call<'a>) {
        let name = format!("note-{}.txt", self.word());
        agent.move_to("project");
        self.steps += 1;
        (self.steps - 1, agent.begin_write(&name, &fresh(&name)))
    }

    fn step(&mut self, is_second: bool, place: Index, work: &Work, meanwhile: Meanwhile) {
        let [agent, other] = [is_second, !is_second].map(|index| &self.agents[usize::from(index)]);
        let nested = if is_second { self.facts.nested_worktrees() } else { Vec::new() };
        let worktree = if nested.is_empty() { "project".to_owned() } else { place.get(&nested).clone() };
        agent.move_to(&worktree);
        let begun = self.begin(agent, &worktree, work);
        let mut unfinished = None;
        match (meanwhile, work) {
            (Meanwhile::OtherWrites, _) => {
                let note = self.begin_note(other);
                self.perform(note).end();
            }
            (Meanwhile::OtherIsWriting, _) => unfinished = Some(self.begin_note(other)),
            (Meanwhile::Order, Work::Edit { .. }) => self.order(),
            _ => {}
        }
        let call = self.perform(begun);
        let unfinished = unfinished.map(|note| self.perform(note));
        if matches!((meanwhile, work), (Meanwhile::Order, Work::Sql(sql, _)) if !sql.starts_with("INSERT")) {
            self.order();
        }
        call.end();
        unfinished.into_iter().for_each(Call::end);
    }

    fn play(&mut self, event: &Event) {
        match event {
            Event::Step { is_second, place, work, meanwhile } => {
                self.step(*is_second, *place, work, *meanwhile)
            }
            Event::User { is_beside, work } => {
                let line = self.line(work);
                self.world.sh(&format!("cd {}; {line}", if *is_beside { "../side" } else { "." }));
                self.look();
            }
            Event::Order => self.order(),
            Event::Restart => {
                std::mem::replace(&mut self.application, Application::start(self.world, "app.db")).stop();
                self.look();
            }
            Event::Undo { .. } if self.records.is_empty() => {}
            Event::Undo { step, is_redone } => self.undo(step.index(self.records.len()), *is_redone),
        }
    }

    fn undo(&mut self, index: usize, is_redone: bool) {
        let listed = &self.world.json("step ls")[self.records[index].order];
        let outcome = self.world.try_run(&format!("undo --step {} -y", listed["step"]));
        let live = self.look();
        let context = format!("undoing {}: {}{}", listed["line"], outcome.stdout, outcome.stderr);
        judge(&self.records[index], [&live, &self.facts], &outcome, &context);
        self.assert_sound(&context);
        if outcome.code == 0 && is_redone {
            self.world.run("redo -y");
            self.look();
            assert_eq!(live.differences(&self.facts), BTreeSet::new(), "the redo after {context}");
            self.assert_sound(&format!("the redo after {context}"));
        } else if outcome.code == 0 {
            self.records.remove(index);
        }
    }

    fn assert_sound(&mut self, context: &str) {
        assert_eq!(self.application.sql("PRAGMA integrity_check"), "ok", "{context}");
        let fsck = Outcome::of(self.world.command("git").args(["fsck", "--full", "--no-dangling"]));
        assert_eq!((fsck.code, fsck.stdout + &fsck.stderr), (0, String::new()), "{context}");
    }
}

/// Lines 0, 2 and 4 are edited. Those between them keep the edits apart.
fn fresh(name: &str) -> String {
    (0..5).map(|line| format!("{name}-{line}\n")).collect()
}

/// `live` is from just before the undo of `step`, and `now` from just after it.
fn judge(step: &Record, [live, now]: [&Facts; 2], outcome: &Outcome, context: &str) {
    let (own, changed) = (step.before.differences(&step.after), live.differences(now));
    let has_changed_again =
        |key: &Key| ![&step.before, &step.after].iter().any(|then| then.get(key) == live.get(key));
    if outcome.code != 0 {
        assert_eq!((outcome.code, changed), (1, BTreeSet::new()), "{context}");
        // A branch can be in use, the branch on either side of a switch can have moved, and a worktree can have been worked in.
        let is_in_use = |later: &Key| match later {
            Key::Head(_) if own.iter().any(|key| matches!(key, Key::Ref(_) | Key::Head(_))) => true,
            Key::Ref(_) if own.iter().any(|key| matches!(key, Key::Head(_))) => true,
            _ => later.worktree().is_some_and(|worktree| {
                let head = Key::Head(worktree.clone());
                step.before.get(&head).is_some() != step.after.get(&head).is_some()
            }),
        };
        let is_justified = match outcome.stderr.contains("later work is in the way") {
            true => own.iter().any(has_changed_again) || step.after.differences(live).iter().any(is_in_use),
            false => outcome.stderr.contains("changed no file here") && own.is_empty(),
        };
        assert!(is_justified, "refused without a reason, when {context}{own:?}");
        return;
    }
    assert_eq!(Vec::from_iter(changed.difference(&own)), [] as [&Key; 0], "others' work, {context}");
    for key in &own {
        // Staging that was committed since stays, and so does a worktree's absence.
        let may_stay = (now.is_committed(key) && step.before.is_committed(key))
            || (matches!(key, Key::Head(_) | Key::Staged(..))
                && key.worktree().is_some_and(|own| now.get(&Key::Head(own.clone())).is_none()));
        if !may_stay || changed.contains(key) {
            assert!(!has_changed_again(key), "a later change to {key:?} was lost or passed over, {context}");
            assert_eq!(now.get(key), step.before.get(key), "{key:?}, {context}");
        }
    }
    let said = outcome.stdout.clone() + &outcome.stderr;
    let repairs_git = said.contains("restores objects") || said.contains("restores the reflog");
    assert_eq!(said.contains("took back"), !changed.is_empty() || repairs_git, "{context}");
}

fn play_history(events: &[Event], is_watched: bool) {
    let world = World::new();
    FILES.iter().for_each(|name| world.write(&format!("project/{name}"), fresh(name)));
    world.write("project/.gitignore", "app.db*\ntrees\n");
    world.init_repository();
    world.sh("git branch old; git worktree add -q ../side -b side
        (cd ../side; sed -i 5s/.*/side/ b.txt; git commit -qam side); sed -i 1s/.*/main/ a.txt; git commit -qam main");
    let mut application = Application::start(&world, "app.db");
    application.sql(
        "PRAGMA journal_mode = wal;; CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, note)
        ;; CREATE INDEX by_note ON orders (note);; INSERT INTO orders (note) VALUES (1), (2), (3), (4), (5), (6)",
    );
    world.track();
    is_watched.then(|| world.run("watch --detach"));
    let (agents, facts) =
        (["one", "two"].map(|name| world.conversation(name)), Facts::read(&world, &mut application));
    let mut play =
        Play { world: &world, agents: &agents, application, facts, records: Vec::new(), steps: 0, words: 0 };
    events.iter().for_each(|event| play.play(event));
}

proptest! {
    #![proptest_config(crate::seeded(crate::rounds(12) as u32))]

    #[test]
    fn any_step_goes_back_alone_and_leaves_git_and_the_database_sound(
        events in prop::collection::vec(event(), 4..16),
        undos in prop::collection::vec(undo(), 1..4),
        is_watched in prop::bool::weighted(0.2),
    ) {
        play_history(&[events, undos].concat(), is_watched);
    }
}
