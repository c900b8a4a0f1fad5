------------------------------ MODULE Deletion ------------------------------
(* One topic is created, written to and deleted, while nodes lag behind the  *)
(* catalog, writes land late, and a restore may take over at any point.      *)
(*                                                                           *)
(* Any node may act as the catalog's leader, deposed or not, by what it has  *)
(* applied. Any that takes the topic for live may lead a partition of it.    *)
EXTENDS Guards, Integers

(* What a catalog says of the topic. It only moves forward.                  *)
Unknown == 0
Live == 1
Tombstone == 2
Forgotten == 3
Nothing == -1

Generations == {1, 2}
Nodes == {1, 2, 3}
GenerationOf(n) == IF n = 3 THEN 2 ELSE 1

VARIABLES
    catalog,    \* Committed, in each generation. `Nothing` until a restore has read it.
    applied,    \* By each node. `Nothing` if it does not run.
    published,  \* The highest catalog document of each generation.
    confirmed,  \* The highest after which the generation still owned the prefix.
    claimed,    \* Whether generation 2 is.
    writing,    \* Whether a write to the topic's folder is under way.
    stored,     \* Whether the folder holds anything.
    removed,    \* Whether a deletion was ever sent for something in it.
    clean       \* Whether each generation has made a removal that lets it forget.
documents == <<published, confirmed>>
folder == <<writing, stored, removed>>
vars == <<catalog, applied, documents, claimed, folder, clean>>

Runs(n) == applied[n] # Nothing
Owns(g) == g = 2 \/ ~claimed
Holder == IF claimed THEN 2 ELSE 1
Highest == IF published[2] # Nothing THEN published[2] ELSE published[1]

Init ==
    /\ catalog = <<Unknown, Nothing>> /\ applied = <<Unknown, Unknown, Nothing>>
    /\ published = catalog /\ confirmed = catalog
    /\ claimed = FALSE /\ writing = FALSE /\ stored = FALSE /\ removed = FALSE
    /\ clean = <<FALSE, FALSE>>

Commit(g, from, to) ==
    /\ catalog[g] = from /\ catalog' = [catalog EXCEPT ![g] = to]
    /\ UNCHANGED <<applied, documents, claimed, folder, clean>>

(* A topic's id is random, so a restored cluster never creates it again.     *)
Create == Commit(1, Unknown, Live)
Delete(g) == Commit(g, Live, Tombstone)
Forget(g) == clean[g] /\ Commit(g, Tombstone, Forgotten)

Apply(n) ==
    /\ Runs(n) /\ applied[n] < catalog[GenerationOf(n)]
    /\ applied' = [applied EXCEPT ![n] = @ + 1]
    /\ UNCHANGED <<catalog, documents, claimed, folder, clean>>

Publish(n) ==
    LET g == GenerationOf(n) IN
    /\ applied[n] > published[g]
    /\ published' = [published EXCEPT ![g] = applied[n]]
    /\ UNCHANGED <<catalog, applied, confirmed, claimed, folder, clean>>

Confirm(g) ==
    /\ Guard("CheckOwnerAfterPublishing") => Owns(g)
    /\ confirmed' = [confirmed EXCEPT ![g] = published[g]]
    /\ UNCHANGED <<catalog, applied, published, claimed, folder, clean>>

Write(n) ==
    /\ applied[n] = Live
    /\ Guard("PublishTopicBeforeUploading") => confirmed[GenerationOf(n)] >= Live
    /\ writing' = TRUE
    /\ UNCHANGED <<catalog, applied, documents, claimed, stored, removed, clean>>

Land ==
    /\ writing /\ writing' = FALSE /\ stored' = TRUE
    /\ UNCHANGED <<catalog, applied, documents, claimed, removed, clean>>

(* Node 2 is the one that may be down or cut off. That a fenced cluster has  *)
(* stopped, and that writes have landed, is assumed from the time gone by.   *)
IsQuiet(g) ==
    /\ \A n \in Nodes :
        \/ ~Runs(n) \/ GenerationOf(n) > g
        \/ GenerationOf(n) = g /\ applied[n] >= Tombstone
        \/ n = 2 /\ ~Guard("AwaitAbsentNodes")
    /\ Guard("AwaitLateWrites") => ~writing

Reap(n) ==
    LET g == GenerationOf(n) IN
    /\ \/ /\ applied[n] = Tombstone
          /\ Guard("PublishTombstoneFirst") => confirmed[g] >= Tombstone
       \/ applied[n] = Unknown /\ ~Guard("SpareUnknownTopics")
    /\ stored' = FALSE /\ removed' = (removed \/ stored)
    /\ clean' = [clean EXCEPT ![g] = @ \/ IsQuiet(g)]
    /\ UNCHANGED <<catalog, applied, documents, claimed, writing>>

Claim == claimed' = TRUE /\ UNCHANGED <<catalog, applied, documents, folder, clean>>

ReadCatalog ==
    /\ claimed /\ catalog[2] = Nothing
    /\ LET read == IF Highest = Tombstone /\ ~Guard("RestoreTombstones") THEN Forgotten
                   ELSE Highest
       IN  catalog' = [catalog EXCEPT ![2] = read] /\ applied' = [applied EXCEPT ![3] = read]
    /\ UNCHANGED <<documents, claimed, folder, clean>>

StopFenced ==
    /\ claimed /\ applied' = <<Nothing, Nothing, applied[3]>>
    /\ UNCHANGED <<catalog, documents, claimed, folder, clean>>

Next ==
    \/ Create \/ Land \/ Claim \/ ReadCatalog \/ StopFenced
    \/ \E g \in Generations : Delete(g) \/ Forget(g) \/ Confirm(g)
    \/ \E n \in Nodes : Apply(n) \/ Publish(n) \/ Write(n) \/ Reap(n)

(* Writes and removals can repeat for ever, so each has its own condition.   *)
Spec ==
    /\ Init /\ [][Next]_vars
    /\ WF_vars(\/ ReadCatalog \/ StopFenced \/ Confirm(Holder)
               \/ \E n \in Nodes : Apply(n) \/ Publish(n))
    /\ WF_vars(\E n \in Nodes : Reap(n))

CommittedReadable == catalog[Holder] = Live => ~removed

PublishedWhole == Highest = Live => ~removed

OrphansGo == <>[](stored => catalog[Holder] = Live)
=============================================================================
