//! When an index gets its route's alias, and when an exclusive one leaves all other indices.

use std::collections::BTreeMap;

use super::Indices;
use crate::Result;
use crate::engine::Collection;
use crate::route::Plan;

impl Indices {
    /// An alias that someone took off an index is not given back, unless the index is made anew.
    pub(super) async fn alias_to_give(
        &self,
        plan: &Plan,
        collection: Collection,
        index: &str,
    ) -> Result<Option<String>> {
        let settings = &plan.route.settings;
        let Some(alias) = &settings.alias else {
            return Ok(None);
        };
        let (is_due, was_given) = {
            let state = self.state.lock();
            let mut known = state.collections[collection.0].indices.iter();
            (
                !settings.exclusive_alias || state.aliases.contains(alias),
                known.any(|known| known.name == index && known.alias.as_ref() == Some(alias)),
            )
        };
        let gives = is_due && !(was_given && self.client.index_exists(index).await?);
        Ok(gives.then(|| alias.clone()))
    }

    /// The exclusive aliases that are yet to be taken over, each with this file's indices.
    pub fn aliases_to_take(&self) -> BTreeMap<String, Vec<String>> {
        let state = self.state.lock();
        let wanted = self
            .routes
            .iter()
            .filter(|route| route.settings.exclusive_alias);
        let wanted = wanted
            .filter_map(|route| route.settings.alias.clone())
            .filter(|alias| !state.aliases.contains(alias));
        let indices_of = |alias: &String| {
            let is_behind = |name: &str| {
                self.routes
                    .iter()
                    .any(|it| it.name() == name && it.settings.alias.as_ref() == Some(alias))
            };
            let collections = state
                .collections
                .iter()
                .filter(|it| !it.retired && is_behind(&it.route));
            let mut names: Vec<_> = collections
                .flat_map(|it| &it.indices)
                .map(|index| index.name.clone())
                .collect();
            names.sort_unstable();
            names.dedup();
            names
        };
        wanted
            .map(|alias| (alias.clone(), indices_of(&alias)))
            .collect()
    }

    /// Leaves each exclusive alias on this file's indices alone. Call it once they are complete.
    pub async fn take_aliases(&mut self) -> Result<()> {
        for (alias, indices) in self.aliases_to_take() {
            if indices.is_empty() {
                tracing::warn!(
                    "the alias `{alias}` stays where it is, as no index has been written for it"
                );
                continue;
            }
            self.client.refresh(&indices).await?;
            self.client
                .make_alias_exclusive(
                    &alias,
                    &indices.iter().map(String::as_str).collect::<Vec<_>>(),
                )
                .await?;
            tracing::info!("the alias `{alias}` now points at {}", indices.join(", "));
            let mut state = self.state.lock();
            for index in state
                .collections
                .iter_mut()
                .flat_map(|it| &mut it.indices)
                .filter(|it| indices.contains(&it.name))
            {
                index.alias = Some(alias.clone());
            }
            state.aliases.push(alias);
            self.is_saved = false;
        }
        self.save().await
    }
}
