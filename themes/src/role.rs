//! The roles that a theme gives styles to.
/// What a piece of the screen means. A theme file writes role names in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The base style for everything, including the screen's background.
    Text,
    Dim,
    Border,
    /// The border of the pane that has keyboard focus.
    Focus,
    Accent,
    Badge,
    Selection,
    /// The selection in a pane that does not have keyboard focus.
    SelectionInactive,
    Added,
    Removed,
    Changed,
    Renamed,
    Warning,
    Error,
    /// What a search found.
    Match,
    AddedLine,
    RemovedLine,
    /// A line that was moved, and not changed.
    MovedLine,
    AddedWord,
    RemovedWord,
    Keyword,
    String,
    Comment,
    Constant,
    Function,
    Type,
}

impl Role {
    /// Every role with its name, in declaration order, so that `role as usize` is the role's index.
    pub(crate) const ALL: [(Self, &str); 26] = [
        (Self::Text, "text"),
        (Self::Dim, "dim"),
        (Self::Border, "border"),
        (Self::Focus, "focus"),
        (Self::Accent, "accent"),
        (Self::Badge, "badge"),
        (Self::Selection, "selection"),
        (Self::SelectionInactive, "selection_inactive"),
        (Self::Added, "added"),
        (Self::Removed, "removed"),
        (Self::Changed, "changed"),
        (Self::Renamed, "renamed"),
        (Self::Warning, "warning"),
        (Self::Error, "error"),
        (Self::Match, "match"),
        (Self::AddedLine, "added_line"),
        (Self::RemovedLine, "removed_line"),
        (Self::MovedLine, "moved_line"),
        (Self::AddedWord, "added_word"),
        (Self::RemovedWord, "removed_word"),
        (Self::Keyword, "keyword"),
        (Self::String, "string"),
        (Self::Comment, "comment"),
        (Self::Constant, "constant"),
        (Self::Function, "function"),
        (Self::Type, "type"),
    ];
}
