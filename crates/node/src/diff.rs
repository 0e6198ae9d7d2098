//! The unified diff of a file in which nearpull changes one block.

const CONTEXT: usize = 3;

/// One hunk, from the first line that differs to the last.
pub fn hunk(before: &str, after: &str) -> String {
    let [old, new] = [before, after].map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let head = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let tail =
        old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(|(old, new)| old == new).count();
    let (start, unshown) = (head.saturating_sub(CONTEXT), tail.saturating_sub(CONTEXT));
    let range = |lines: &[&str]| match lines.len() - unshown - start {
        0 => format!("{start},0"),
        1 => format!("{}", start + 1),
        count => format!("{},{count}", start + 1),
    };
    let (old_end, new_end) = (old.len() - tail, new.len() - tail);
    let parts = [
        (' ', &old[start..head]),
        ('-', &old[head..old_end]),
        ('+', &new[head..new_end]),
        (' ', &old[old_end..old.len() - unshown]),
    ];
    let mut hunk = format!("@@ -{} +{} @@\n", range(&old), range(&new));
    for (sign, lines) in parts {
        for line in lines {
            let ending = if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            hunk += &format!("{sign}{line}{ending}");
        }
    }
    hunk
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hunks_are_written_as_patch_reads_them() {
        assert_eq!(hunk("", "a\nb\n"), "@@ -0,0 +1,2 @@\n+a\n+b\n");
        assert_eq!(hunk("a", ""), "@@ -1 +0,0 @@\n-a\n\\ No newline at end of file\n");
        assert_eq!(hunk("a\n", "a\na\n"), "@@ -1 +1,2 @@\n a\n+a\n");
        let changed = hunk("1\n2\n3\n4\nx\n5\n6\n7\n8\n", "1\n2\n3\n4\ny\n5\n6\n7\n8\n");
        assert_eq!(changed, "@@ -2,7 +2,7 @@\n 2\n 3\n 4\n-x\n+y\n 5\n 6\n 7\n");
    }
}
