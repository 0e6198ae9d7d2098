//! An image that a pod waits for, from its first attempt until no pod does.
//!
//! The runtime gets only layers, never an image. The kubelet's own pull still makes the image.

use std::future::pending;

use nearpull_admin::{PrefetchKind, PrefetchOutcome};
use tokio_util::sync::CancellationToken;

use super::{attempt::Attempt, context::Task, permits::Permit};
use crate::plan::Plan;

pub async fn run(task: Task<'_>, permit: Permit<'_>, stop: CancellationToken) {
    let mut permit = Some(permit);
    loop {
        let proxy = task.context.plan.borrow().proxy.clone();
        let mut attempt = Attempt::new(&task);
        let ended = stop.run_until_cancelled(attempt.run(permit.take())).await;
        task.begun.cancel();
        let (kind, outcome) = (attempt.kind(), attempt.report(ended).await);

        let is_worth_another = async {
            if matches!(outcome, PrefetchOutcome::Unpacked | PrefetchOutcome::Present) {
                pending::<()>().await;
            }
            let is_new_proxy = |plan: &Plan| plan.proxy.is_some() && plan.proxy != proxy;
            tokio::select! {
                // A bound pod's image may use the node's credentials and its pull's quota, and needs no budget.
                () = task.until_bound(), if kind == PrefetchKind::Guess => {}
                () = task.context.until(is_new_proxy), if outcome == PrefetchOutcome::Failed => {}
                else => pending().await,
            }
        };
        let tries_again = tokio::select! {
            biased;
            () = stop.cancelled() => false,
            () = is_worth_another => true,
            never = attempt.keep() => match never {},
        };
        attempt.release().await;
        if !tries_again {
            return;
        }
    }
}
