use std::ops::Deref;

/// Holds something whose drop may wait for the disk, such as a temporary file or the last descriptor of a deleted
/// one. When this is dropped within the async runtime, the value is dropped on a blocking thread.
pub struct DropOffThread<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DropOffThread<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn into_inner(mut self) -> T {
        self.0.take().unwrap_or_else(|| unreachable!("the value is there until this is consumed or dropped"))
    }
}

impl<T: Send + 'static> Deref for DropOffThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
            .as_ref()
            .unwrap_or_else(|| unreachable!("the value is there until this is consumed or dropped"))
    }
}

impl<T: Send + 'static> Drop for DropOffThread<T> {
    fn drop(&mut self) {
        if let Some((value, runtime)) = self.0.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{self, ThreadId};

    use tokio::sync::oneshot;

    use super::*;

    struct Witness(Option<oneshot::Sender<ThreadId>>);

    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.take().unwrap().send(thread::current().id()).unwrap();
        }
    }

    #[tokio::test]
    async fn the_value_is_not_dropped_on_the_async_worker() {
        let (sender, dropped_on) = oneshot::channel();
        drop(DropOffThread::new(Witness(Some(sender))));
        assert_ne!(dropped_on.await.unwrap(), thread::current().id());
    }
}
