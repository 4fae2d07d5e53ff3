//! The Output tab.

use belay_themes::Role;
use belay_view::Row;
use belay_view::words::count;

use super::{Canvas, stream};
use crate::layout::Areas;
use crate::state::App;

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas) {
    let (app, palette) = (canvas.app, canvas.palette);
    match app.output() {
        None => {}
        Some(Err(error)) => canvas.prose(areas.tab, canvas.error_rows(error)),
        Some(Ok(output)) if output.printed.is_empty() => {
            let text = match app.output_step() {
                None => "No command belongs to this row.",
                Some(step) if step.session.is_some() && output.is_live => {
                    "It is running. What it prints is known once its end is reported."
                }
                Some(_) if output.is_live => "It has printed nothing so far.",
                Some(step) if step.unanswered => {
                    "Its end was never reported, so what it printed is not known."
                }
                Some(step) if step.session.is_some() && step.actor == "human" => {
                    "What a recorded shell prints is not kept."
                }
                Some(_) => "No output.",
            };
            let changes = app
                .stream()
                .filter(|own| own.is_empty() && !app.is_comparing())
                .map(|own| stream::unchanged(app, own));
            canvas.remark(areas.tab, &format!("{text} {}", changes.unwrap_or_default()));
        }
        Some(Ok(output)) => {
            let row = |index: usize| {
                let row =
                    output.printed.row(index, palette).marking(app.needle.as_ref(), palette[Role::Match]);
                match output.printed.errors.binary_search(&index) {
                    _ if output.landed == Some(index) => Row::of("▌", palette[Role::Focus])
                        .then(row.fit(areas.tab.width.saturating_sub(1).into()).on(palette[Role::Selection])),
                    Ok(_) => Row::of("▏", palette[Role::Error]).then(row),
                    Err(_) => Row::plain(" ").then(row),
                }
            };
            canvas.rows(areas.tab, (output.top..output.printed.len()).map(row));
        }
    }
}

/// What the pane's bottom border says: whether more is to come, the errors, and the rows that are in view.
pub(super) fn status(app: &App, height: u16) -> Row {
    let Some(Ok(output)) = app.output() else { return Row::new() };
    let (palette, length, errors) = (&app.palette, output.printed.len(), output.printed.errors.len());
    let parts = [
        output.is_live.then(|| Row::of("▶ live", palette[Role::Added])),
        (errors > 0).then(|| Row::of(count(errors, "error line"), palette[Role::Removed])),
        (length > height.into()).then(|| {
            Row::of(
                format!("{}/{length}", (output.top + usize::from(height)).min(length)),
                palette[Role::Dim],
            )
        }),
    ];
    Row::join(parts.into_iter().flatten(), &Row::plain("  "))
}
