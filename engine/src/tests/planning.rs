//! What a plan says, and that applying it does just that.

use belay_base::error::ErrorKind;
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_catalog::steps::Step;
use belay_undo::apply::apply;
use belay_undo::plan::{Plan, plan};
use belay_undo::request::{Goal, Request};

use super::memory::{Scene, undo};

fn plan_for(scene: &Scene, goal: Goal) -> Plan {
    plan(&scene.sandbox, &Request::new(goal)).unwrap()
}

fn numbers(steps: &[Step]) -> Vec<u64> {
    steps.iter().map(|step| step.step.0).collect()
}

#[test]
fn a_plan_lists_both_branches_and_changes_nothing() {
    let scene = Scene::new();
    scene.steps(&["a", "b"]);
    scene.rewind(1);
    scene.steps(&["c"]);
    scene.write("unsaved", "mine");
    let version = scene.sandbox.engine.timeline_version().unwrap();
    let preview = plan_for(&scene, Goal::Rewind(CheckpointNumber(2))).preview.unwrap();
    let paths = Vec::from_iter(preview.changes.files.iter().map(|file| file.path.to_string()));
    assert_eq!(paths, ["/b", "/c", "/unsaved"]);
    assert_eq!(
        (numbers(&preview.undone), numbers(&preview.redone), preview.outside_edits),
        (vec![3], vec![2], true)
    );
    assert_eq!(scene.sandbox.engine.timeline_version().unwrap(), version);
    assert_eq!(scene.files(), ["a", "c", "unsaved"]);
}

#[test]
fn undo_skips_steps_that_changed_nothing_and_walks_back_one_at_a_time() {
    let scene = Scene::new();
    scene.steps(&["a", "b"]);
    scene.run("ls", || ());
    for (step, left) in [(2, "a"), (1, "")] {
        assert_eq!(numbers(&scene.apply(Goal::UndoLast(None)).unwrap().steps), [step]);
        assert_eq!(scene.files().concat(), left);
    }
    assert!(scene.apply(Goal::UndoLast(None)).is_err());
}

#[test]
fn an_earlier_step_is_not_taken_back_over_later_ones_unless_asked() {
    let scene = Scene::new();
    scene.steps(&["a", "b", "c"]);
    assert_eq!(plan_for(&scene, undo(2)).conflicts[0].steps, [StepNumber(3)]);
    assert_eq!(scene.apply(undo(2)).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(scene.files(), ["a", "b", "c"]);

    let mut request = Request::new(undo(2));
    request.choice.overwrite = true;
    apply(&scene.sandbox, &request, None).unwrap();
    assert_eq!(scene.files(), ["a"]);
}

#[test]
fn a_plan_that_a_new_step_has_outdated_is_not_applied() {
    let scene = Scene::new();
    scene.steps(&["a"]);
    let shown = plan_for(&scene, Goal::Rewind(CheckpointNumber::FIRST));
    scene.steps(&["b"]);
    assert_eq!(
        apply(&scene.sandbox, &shown.request, Some(&shown)).unwrap_err().kind(),
        ErrorKind::PlanChanged
    );
    assert_eq!(scene.files(), ["a", "b"]);

    let shown = plan_for(&scene, shown.request.goal);
    apply(&scene.sandbox, &shown.request, Some(&shown)).unwrap();
    assert!(scene.files().is_empty());
}

#[test]
fn a_plan_names_the_steps_that_reached_outside() {
    let scene = Scene::new();
    scene.steps(&["a"]);
    scene.run("git push --force origin main", || scene.write("pushed", ""));
    let preview = plan_for(&scene, Goal::Rewind(CheckpointNumber::FIRST)).preview.unwrap();
    assert_eq!((numbers(&preview.undone), numbers(&preview.irreversible)), (vec![1, 2], vec![2]));
}
