//! The account of image pulls: one record for each, and totals over time.

mod notes;
mod query;
mod record;
mod totals;

pub use notes::{Arrival, PullNote, PullNotes, RuntimePull};
pub use query::{ImageFilter, PodName, PullQuery};
pub use record::{BySource, Phase, PullRecord, PullResult, Puller, Span, Step, StepKind};
pub use totals::{PullPeriods, PullTimeline, PullTimes, PullTotals};
