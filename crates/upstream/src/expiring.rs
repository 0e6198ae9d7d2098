use std::{hash::Hash, time::Duration};

use dashmap::DashMap;
use tokio::time::Instant;

/// dashmap's default grows with the number of cores, and a proxy has a dozen of these maps for each registry.
const SHARDS: usize = 4;

/// A map whose entries expire, with a bound on their number. When it is full, those closest to expiry go first.
pub struct ExpiringMap<K, V> {
    entries: DashMap<K, (V, Instant)>,
    capacity: usize,
}

impl<K: Hash + Eq, V: Clone> ExpiringMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: DashMap::with_shard_amount(SHARDS), capacity }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        self.get_with_time_left(key).map(|(value, _)| value)
    }

    pub fn get_with_time_left(&self, key: &K) -> Option<(V, Duration)> {
        let entry = self.entries.get(key)?;
        let left = entry.1.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())?;
        Some((entry.0.clone(), left))
    }

    pub fn contains(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn insert(&self, key: K, value: V, lifetime: Duration) {
        if self.entries.len() >= self.capacity && !self.entries.contains_key(&key) {
            self.make_room();
        }
        self.entries.insert(key, (value, Instant::now() + lifetime));
    }

    pub fn remove(&self, key: &K) {
        self.entries.remove(key);
    }

    pub fn remove_if(&self, key: &K, is_outdated: impl FnOnce(&V) -> bool) {
        self.entries.remove_if(key, |_, (value, _)| is_outdated(value));
    }

    pub fn retain(&self, keep: impl Fn(&K) -> bool) {
        self.entries.retain(|key, _| keep(key));
    }

    /// Frees an eighth at once, so that the scan is paid for by many inserts.
    fn make_room(&self) {
        let mut expiries: Vec<Instant> = self.entries.iter().map(|entry| entry.1).collect();
        expiries.sort_unstable();
        let cutoff = expiries.get(expiries.len() / 8).copied().max(Some(Instant::now()));
        self.entries.retain(|_, (_, expiry)| Some(*expiry) > cutoff);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn an_entry_lasts_for_its_lifetime() {
        let map = ExpiringMap::new(8);
        map.insert("key", 1, 2 * SECOND);
        tokio::time::advance(SECOND).await;
        assert_eq!(map.get_with_time_left(&"key"), Some((1, SECOND)));
        tokio::time::advance(SECOND).await;
        assert_eq!(map.get(&"key"), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_map_drops_what_expires_first() {
        let map = ExpiringMap::new(16);
        (1..=1000).for_each(|key| map.insert(key, (), key * SECOND));
        assert!(map.entries.len() <= 16);
        assert!((990..=1000).all(|key| map.contains(&key)));
    }
}
