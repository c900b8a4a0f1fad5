------------------------------- MODULE Commits -------------------------------
(* Transactions over a partition and a group's offsets, under restores.      *)
(* A cluster is known by its generation. One that has been replaced goes on  *)
(* writing, and so does a restore.                                           *)
(*                                                                           *)
(* A participant's part in a commit is called its marker. It is final once a *)
(* restore can't take it back: a fragment covers it, or the group has        *)
(* dropped the offsets that it replaced. Tails.tla has the shared objects.   *)
EXTENDS FiniteSets, Guards, Integers, Sequences

Participants == {"partition", "group"}

(* Each behaviour takes one set of bounds, since their product is too large. *)
(* `commits` has how many each generation may decide.                        *)
Bounds == {[commits |-> <<2, 0>>, ids |-> {1, 2}, scopes |-> SUBSET Participants \ {{}}],
           [commits |-> <<1, 1, 0>>, ids |-> {1}, scopes |-> {Participants}]}

VARIABLES
    max,
    owner,      \* The highest generation that is claimed.
    commits,    \* Every commit that was decided.
    clusters,   \* The state of each that runs.
    released,
    state,      \* The coordinator's highest state in the bucket.
    shared,     \* Each participant's markers that reached the bucket and were not final.
    roots,      \* Each participant's highest root, with its final markers.
    verdicts,   \* The highest stored verdicts: what is kept of all earlier generations.
    restores    \* The state of each that is under way.
bucket == <<state, shared, roots, verdicts>>
vars == <<max, owner, commits, clusters, released, bucket, restores>>

Running == DOMAIN clusters
With(map, key, value) == [k \in DOMAIN map \cup {key} |-> IF k = key THEN value ELSE map[k]]
Except(map, key) == [k \in DOMAIN map \ {key} |-> map[k]]

Of(c, set) == {commit \in set : commit.generation = c}
Earlier(commit, set) ==
    {it \in Of(commit.generation, set) : it.id = commit.id /\ it.number < commit.number}

Blank(c, number) == [generation |-> c, number |-> number, pending |-> {}]

(* `states` has the coordinator's states, from the last published one on.    *)
Cluster(c, number, restored) == [states |-> <<Blank(c, number)>>, restored |-> restored]
Now(c) == clusters[c].states[Len(clusters[c].states)]
Change(c, next) == clusters' = [clusters EXCEPT ![c].states = Append(@, next)]

Init ==
    /\ max \in Bounds /\ owner = 1 /\ commits = {} /\ released = {} /\ restores = <<>>
    /\ shared = [p \in Participants |-> {}] /\ state = Blank(1, 0)
    /\ clusters = [c \in {1} |-> Cluster(1, 0, [p \in Participants |-> {}])]
    /\ roots = [p \in Participants |-> [generation |-> 1, final |-> {}]]
    /\ verdicts = [generation |-> 1, kept |-> {}]

Decide(c) ==
    \E id \in IF commits = {} THEN {1} ELSE max.ids, participants \in max.scopes :
        LET number == Now(c).number + 1
            commit == [generation |-> c, number |-> number, id |-> id,
                       participants |-> participants]
        IN  /\ c = owner /\ Cardinality(Of(c, commits)) < max.commits[c]
            /\ commits' = commits \cup {commit}
            /\ Change(c, [Now(c) EXCEPT !.number = number, !.pending = @ \cup {commit}])
            /\ UNCHANGED <<max, owner, released, bucket, restores>>

(* The markers of one id reach the bucket in order, and only after a root of *)
(* their generation.                                                         *)
Put(commit, p) ==
    /\ p \in commit.participants /\ roots[p].generation = commit.generation
    /\ \A it \in Earlier(commit, commits) : p \in it.participants => it \in shared[p]
    /\ shared' = [shared EXCEPT ![p] = @ \cup {commit}]
    /\ UNCHANGED <<max, owner, commits, clusters, released, state, roots, verdicts, restores>>

(* A participant answers only after a check of the owner.                    *)
Forget(c) ==
    \E commit \in Now(c).pending :
        LET answers == {(commit \in shared[p]) : p \in commit.participants} IN
        /\ c = owner
        /\ IF Guard("ForgetAfterAllParticipants") THEN answers = {TRUE} ELSE TRUE \in answers
        /\ Guard("ForgetInOrderPerId") => Earlier(commit, Now(c).pending) = {}
        /\ Change(c, [Now(c) EXCEPT !.pending = @ \ {commit}])
        /\ UNCHANGED <<max, owner, commits, released, bucket, restores>>

PublishState(c) ==
    LET states == IF state.generation = c THEN Tail(clusters[c].states) ELSE clusters[c].states IN
    /\ state.generation <= c /\ states # <<>>
    /\ state' = Head(states) /\ clusters' = [clusters EXCEPT ![c].states = states]
    /\ UNCHANGED <<max, owner, commits, released, shared, roots, verdicts, restores>>

Release(c) ==
    LET basis == IF Guard("ReleaseAfterForgetIsPublished") THEN state ELSE Now(c) IN
    /\ Guard("CheckOwnerBeforeReleasing") => c = owner
    /\ released' = released \cup {commit \in Of(c, commits) :
            basis.generation = c /\ commit.number <= basis.number /\ commit \notin basis.pending}
    /\ UNCHANGED <<max, owner, commits, clusters, bucket, restores>>

MakeFinal(commit, p) ==
    /\ commit \in shared[p] /\ roots[p].generation = commit.generation
    /\ (IF p = "group" THEN Guard("KeepReplacedOffsets") ELSE Guard("HoldFragments"))
        => commit \in released
    /\ roots' = [roots EXCEPT ![p].final = @ \cup {commit}]
    /\ UNCHANGED <<max, owner, commits, clusters, released, state, shared, verdicts, restores>>

(* Each field is empty until it has been read.                               *)
Claim ==
    /\ owner < Len(max.commits) /\ owner' = owner + 1
    /\ restores' = With(restores, owner', [verdicts |-> {}, state |-> {}, logs |-> {}])
    /\ UNCHANGED <<max, commits, clusters, released, bucket>>

Note(c, field, value) ==
    /\ restores[c][field] = {} /\ restores' = [restores EXCEPT ![c][field] = {value}]
    /\ UNCHANGED <<max, owner, commits, clusters, released, bucket>>

ReadVerdicts(c) == Note(c, "verdicts", verdicts)
ReadState(c) == restores[c].verdicts # {} /\ Note(c, "state", state)
ReadLogs(c) ==
    /\ Guard("ReadVerdictsBeforeLogs") => restores[c].state # {}
    /\ Note(c, "logs", [p \in Participants |->
            [final |-> roots[p].final,
             open |-> Of(roots[p].generation, shared[p]) \ roots[p].final]])

IsSameGeneration(a, b) == Guard("MatchNumberAndGeneration") => a.generation = b.generation

IsFound(commit, logs) ==
    \A p \in commit.participants :
        \E marker \in logs[p].open :
            marker.number = commit.number /\ IsSameGeneration(marker, commit)

Keeps(commit, known, logs) ==
    CASE commit.number > known.number \/ ~IsSameGeneration(commit, known) ->
            ~Guard("AbortUnknownNumbers")
      [] commit \in known.pending ->
            /\ IsFound(commit, logs)
            /\ Guard("KeepPrefixPerId") =>
                \A it \in Earlier(commit, known.pending) : IsFound(it, logs)
      [] OTHER -> TRUE

(* Stores the verdicts, checks the owner and starts the cluster, with the    *)
(* markers that are kept as final ones.                                      *)
Seal(c) ==
    \E old \in restores[c].verdicts, known \in restores[c].state, logs \in restores[c].logs :
        LET seen == known.pending \cup UNION {logs[p].open : p \in Participants}
            kept == {commit \in commits :
                IF commit.generation < old.generation THEN commit \in old.kept
                ELSE \/ Keeps(commit, known, logs)
                     \/ ~Guard("VerdictsCoverLateMarkers") /\ commit \notin seen}
            restored == [p \in Participants |-> logs[p].final \cup (logs[p].open \cap kept)]
        IN  /\ verdicts' = IF Guard("StoreVerdictsFirst") /\ verdicts.generation < c
                           THEN [generation |-> c, kept |-> kept] ELSE verdicts
            /\ clusters' = IF Guard("CheckOwnerAfterVerdicts") => c = owner
                           THEN With(clusters, c, Cluster(c, known.number, restored)) ELSE clusters
            /\ restores' = Except(restores, c)
            /\ UNCHANGED <<max, owner, commits, released, state, shared, roots>>

PublishRoot(c, p) ==
    /\ roots[p].generation < c
    /\ roots' = [roots EXCEPT ![p] = [generation |-> c, final |-> clusters[c].restored[p]]]
    /\ UNCHANGED <<max, owner, commits, clusters, released, state, shared, verdicts, restores>>

Progress ==
    \/ \E commit \in commits, p \in Participants : Put(commit, p) \/ MakeFinal(commit, p)
    \/ \E c \in Running :
        Forget(c) \/ PublishState(c) \/ Release(c) \/ \E p \in Participants : PublishRoot(c, p)
    \/ \E c \in DOMAIN restores : ReadVerdicts(c) \/ ReadState(c) \/ ReadLogs(c) \/ Seal(c)

Next == Progress \/ Claim \/ \E c \in Running : Decide(c)
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress)

Restored(c) == UNION {clusters[c].restored[p] : p \in Participants}

NoneTorn ==
    \A c \in Running : \A commit \in Restored(c) :
        \A p \in commit.participants : commit \in clusters[c].restored[p]

PrefixPerId ==
    \A c \in Running : \A commit \in Restored(c) : Earlier(commit, commits) \subseteq Restored(c)

ReleasedKept ==
    \A c \in Running : \A commit \in released : commit.generation < c => commit \in Restored(c)

AllReleased == <>[](Of(owner, commits) \subseteq released)
=============================================================================
