//! An image that a pod waits for, from its first attempt until no pod does.
//!
//! The runtime gets only layers, never an image. The kubelet's own pull still makes the image.

use std::future::pending;

use nearpull_admin::{PrefetchKind, PrefetchOutcome};
use tokio_util::sync::CancellationToken;

use super::{access, attempt::Attempt, context::Task, permits::Permit};
use crate::plan::Plan;

pub async fn run<'a>(task: Task<'a>, permit: Permit<'a>, stop: CancellationToken) {
    let unproven = task.wanted.rollout.as_ref().filter(|it| !it.is_proven);
    let (mut permit, mut is_scouting) = (Some(permit), unproven.is_some_and(|it| it.is_scout));
    if unproven.is_some() && !is_scouting {
        drop(permit);
        task.begun.cancel();
        let Some(next) = stop.run_until_cancelled(after_the_scouts(&task)).await else { return };
        permit = next;
    }
    loop {
        let proxy = task.context.plan.borrow().proxy.clone();
        let mut attempt = Attempt::new(&task);
        let ended = stop.run_until_cancelled(attempt.run(permit.take())).await;
        task.begun.cancel();
        let (kind, outcome) = (attempt.kind(), attempt.report(ended).await);

        let is_closed = attempt.is_closed();
        // The image may have been pushed after the template changed, or a pull may have spent the quota meanwhile.
        let may_appear = std::mem::take(&mut is_scouting)
            && matches!(
                outcome,
                PrefetchOutcome::NotFound | PrefetchOutcome::Denied | PrefetchOutcome::Failed
            );
        let is_worth_another = async {
            if matches!(
                outcome,
                PrefetchOutcome::Unpacked | PrefetchOutcome::Staged | PrefetchOutcome::Present
            ) {
                pending::<()>().await;
            }
            let is_new_proxy = |plan: &Plan| plan.proxy.is_some() && plan.proxy != proxy;
            tokio::select! {
                // A bound pod's image may use its pull's quota, and needs no budget.
                () = task.until_bound(), if kind != PrefetchKind::Bound => {}
                () = task.context.until(is_new_proxy), if outcome == PrefetchOutcome::Failed => {}
                () = access::until_open(&task), if is_closed => {}
                () = access::until_known(&task), if may_appear => {}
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

async fn after_the_scouts<'a>(task: &Task<'a>) -> Option<Permit<'a>> {
    access::until_known(task).await;
    tokio::select! {
        permit = task.context.permits.for_prefetch(task.wanted.kind) => permit,
        () = task.until_bound() => None,
    }
}
