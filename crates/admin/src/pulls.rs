//! The account of image pulls: one record for each, and totals over time.

mod notes;
mod pod_name;
mod query;
mod record;
mod totals;

pub use notes::{NewImage, PullNote, PullNotes, RuntimePull};
pub use pod_name::PodName;
pub use query::{ImageFilter, PullQuery};
pub use record::{
    BySource, EarlierPull, Phase, PullRecord, PullResult, Puller, Queue, Span, Step, StepKind, Wait,
};
pub use totals::{PullPeriods, PullTimeline, PullTimes, PullTotals};
