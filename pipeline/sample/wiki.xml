<mediawiki xmlns="http://www.mediawiki.org/xml/export-0.11/" version="0.11" xml:lang="en">
  <!-- Written by a language model for tenfold. The island and every fact about it are invented. -->
  <siteinfo>
    <sitename>Velmora Wiki</sitename>
    <namespaces>
      <namespace key="0" case="first-letter" />
      <namespace key="1" case="first-letter">Talk</namespace>
      <namespace key="6" case="first-letter">File</namespace>
      <namespace key="10" case="first-letter">Template</namespace>
      <namespace key="14" case="first-letter">Category</namespace>
    </namespaces>
  </siteinfo>
  <page>
    <title>Velmora</title>
    <ns>0</ns>
    <id>1</id>
    <revision>
      <text xml:space="preserve">{{Infobox island
| name = Velmora
| capital = [[Port Halden]]
| area = {{convert|2340|km2|sqmi}}
}}
[[File:Velmora map.svg|thumb|The island, with the [[Outer Skerries]] to the west]]
'''Velmora''' ({{IPAc-en|v|ɛ|l|ˈ|m|ɔː|r|ə}}) is an invented island in a cold northern sea. It has an area of {{convert|2,340|km2|sqmi}} and about 61,000 people.&lt;ref&gt;{{cite report|title=Island census|year=2020}}&lt;/ref&gt; The capital of Velmora is [[Port Halden]], which is also the largest town on the island.

== Geography ==
The island is long and narrow, and runs from the south-west to the north-east. The highest mountain on Velmora is [[Mount Orrin]], and the longest river is the [[River Sall]]. The largest lake is [[Lake Imber]]. The west coast is steep and rocky, while the east coast is low, with wide beaches and salt marshes. Most of the people live on the east coast, where the harbours are sheltered from the wind.

== History ==
The first settlers came by boat from the south and lived by fishing and by keeping sheep. For several centuries each village governed itself. Trade in salt and fish drew the villages together, and in 1748 they agreed to send members to one [[Island Assembly]]. The [[Great Storm]] of 1891 destroyed much of the fishing fleet, and the island then turned to building roads, sea walls and a railway.

== See also ==
* [[Economy of Velmora]]
== References ==
{{reflist}}
[[Category:Islands]]</text>
    </revision>
  </page>
  <page>
    <title>Outer Skerries</title>
    <ns>0</ns>
    <id>2</id>
    <revision>
      <text xml:space="preserve">The '''Outer Skerries''' are a group of low rocks off the west coast of [[Velmora]]. Nobody lives on them. The largest rock carries the [[Skerry Light]], and the others are home to seals and to the [[grey tern]], the national bird of the island.

The sea around the rocks is shallow, and many ships were lost there before the lighthouse was built. Boats from [[Port Halden]] take visitors to the skerries in summer, but landing is not allowed while the birds are nesting.
[[Category:Islands]]</text>
    </revision>
  </page>
  <page>
    <title>Port Halden</title>
    <ns>0</ns>
    <id>3</id>
    <revision>
      <text xml:space="preserve">{{Infobox settlement|name=Port Halden|founded=1612}}
'''Port Halden''' is the capital of [[Velmora]] and the largest town on the island. It was founded in 1612 at the mouth of the [[River Sall]], and has about 24,000 people. The [[Island Assembly]] meets in the old customs house beside the harbour.

== The harbour ==
The harbour is deep and stays free of ice all year. It is guarded by a sea wall that is {{convert|900|m|ft}} long, built after the [[Great Storm]].&lt;ref name="wall"&gt;Records of the harbour board.&lt;/ref&gt; Fishing boats land their catch at the north quay before dawn, and the fish market opens at six in the morning. A ferry leaves for the mainland three times a week in summer and once a week in winter.

== The town ==
The oldest streets climb the hill behind the harbour. Their houses are built of dark stone and have steep roofs, so that the snow slides off. The newer part of the town lies across the river, around the station where the [[Coast railway|coast railway]] begins. The town has a hospital, a library, four schools and a small college that teaches navigation and engineering.

{| class="wikitable"
! Year !! People
|-
| 1900 || 9,100
|-
| 2020 || 24,000
|}
[[Category:Towns]]</text>
    </revision>
  </page>
  <page>
    <title>Halden</title>
    <ns>0</ns>
    <id>4</id>
    <redirect title="Port Halden" />
    <revision>
      <text xml:space="preserve">#REDIRECT [[Port Halden]]</text>
    </revision>
  </page>
  <page>
    <title>Mount Orrin</title>
    <ns>0</ns>
    <id>5</id>
    <revision>
      <text xml:space="preserve">'''Mount Orrin''' is the highest mountain on [[Velmora]]. It is {{convert|1,420|m|ft}} high and stands near the middle of the island. The mountain is an old volcano, and its summit is covered with snow from October to May.

== Climbing ==
The usual path starts at the shore of [[Lake Imber]] and takes about five hours. It passes through birch woods, then over open grass, and ends on a ridge of loose black stone. The weather changes quickly, and there is a hut at {{convert|900|m|ft}} where walkers can shelter. On a clear day the whole coast of the island can be seen from the top.

== Plants and animals ==
Sheep graze the lower slopes in summer. Above the trees the ground is covered with moss and heather, and hares and ravens are common. The [[River Sall]] rises from a spring on the east side of the mountain, and the [[Orrin Observatory]] stands on the south ridge.
&lt;!-- Add a photograph of the ridge. --&gt;
[[Category:Mountains]]</text>
    </revision>
  </page>
  <page>
    <title>River Sall</title>
    <ns>0</ns>
    <id>6</id>
    <revision>
      <text xml:space="preserve">The '''River Sall''' is the longest river on [[Velmora]]. It is {{convert|64|km|mi}} long. The river rises on [[Mount Orrin]], flows through [[Lake Imber]], and reaches the sea at [[Port Halden]].

== Course ==
The upper river is fast and narrow, and drops over three waterfalls. Below the lake it slows and winds through the farms of the Sall valley, which has the best soil on the island. Rye, oats and potatoes are grown there. The last {{convert|5|to|7|km|mi}} of the river are tidal.

== Use ==
Water mills once stood in every village along the river, and two of them still grind rye for [[ember bread]]. Timber from [[Thornwood]] was floated down to the shipyards each spring, when the melting snow raised the water. Today the river supplies the drinking water of the capital, and salmon have returned since the old weirs were removed.&lt;ref&gt;{{cite web|url=https://example.org/sall|title=The river}}&lt;/ref&gt;</text>
    </revision>
  </page>
  <page>
    <title>Lake Imber</title>
    <ns>0</ns>
    <id>7</id>
    <revision>
      <text xml:space="preserve">[[File:Imber.jpg|thumb|left|The lake in winter]]
'''Lake Imber''' is the largest and deepest lake on [[Velmora]]. It is {{convert|88|m|ft}} deep and {{convert|11|km|mi}} long. The lake lies at the foot of [[Mount Orrin]], in a valley that was carved by ice.

The water is cold and very clear. The lake freezes in most winters, and the people of the villages on its shore then cross it on skates and sledges. It is the only home of the [[silver char]]. The forest of [[Thornwood]] lies north of the lake, and the [[River Sall]] flows out of its eastern end.

== Stories ==
An old story says that a bell lies at the bottom of the lake, and that it rings before a storm. The sound is real, but it is made by the ice, which cracks and hums when the temperature falls at night.
[[Category:Lakes]]</text>
    </revision>
  </page>
  <page>
    <title>Talk:Lake Imber</title>
    <ns>1</ns>
    <id>8</id>
    <revision>
      <text xml:space="preserve">Is the depth right? The older survey gives another figure. ~~~~</text>
    </revision>
  </page>
  <page>
    <title>Skerry Light</title>
    <ns>0</ns>
    <id>9</id>
    <revision>
      <text xml:space="preserve">The '''Skerry Light''' is a lighthouse on the [[Outer Skerries]], off the west coast of [[Velmora]]. It was built in 1874 and is {{convert|37|m|ft}} tall. The tower is painted white with one red band, and its light flashes twice every ten seconds.

== Building ==
The work took six summers, because the rock is under water at high tide. Each block of granite was cut on the shore, numbered, and carried out by boat. The blocks lock into one another, so that the waves cannot lift them. The tower stood through the [[Great Storm]] without damage, although the sea broke the glass of the lamp room.

== Keepers ==
Three keepers lived in the tower, and they were relieved once a month when the weather allowed. They kept a daily record of the wind and the birds, which is now held by the library in [[Port Halden]]. The light has been automatic since 1979.
[[Category:Buildings]]</text>
    </revision>
  </page>
  <page>
    <title>Coast railway</title>
    <ns>0</ns>
    <id>10</id>
    <revision>
      <text xml:space="preserve">The '''coast railway''' is the only railway on [[Velmora]]. It opened in 1903 and has nine stations. The line begins at [[Port Halden]] and ends at [[Brinmouth]], a distance of {{convert|52|km|mi}}.

== History ==
The railway was built to carry salt and fish, after the [[Great Storm]] had shown the danger of sending everything by sea. The track is narrow, so that it can follow the curves of the shore. Steam engines worked the line until 1961. It has been electric since 1990, and takes its power from the [[Brinmouth tidal station|tidal station]].

== Service ==
Trains run every hour in the day, and the whole journey takes seventy minutes. The line crosses fourteen bridges and passes through one tunnel. An old steam engine still pulls a special train on the night of the [[Lantern Festival]].
[[Category:Transport]]</text>
    </revision>
  </page>
  <page>
    <title>Brinmouth</title>
    <ns>0</ns>
    <id>11</id>
    <revision>
      <text xml:space="preserve">'''Brinmouth''' is the second town of [[Velmora]]. It lies on the east coast, at the end of the [[Coast railway|coast railway]], and has about 8,000 people. The town is known for its salt.

== Salt ==
The summers on the island are too cool to dry sea water in the open, so the salt is made in wide iron pans over a low fire. The pans were first heated with peat and later with coal, and are now heated with power from the [[Brinmouth tidal station|tidal station]]. The salt forms thin white flakes, which are raked out by hand. Most of it is used to cure fish.

== The town ==
Brinmouth has a shallow harbour that dries at low tide. Behind the town lie the largest marshes on the island, where geese and ducks spend the winter. A market is held in the square every Saturday, and the old salt store is now a museum.
[[Category:Towns]]</text>
    </revision>
  </page>
  <page>
    <title>Grey tern</title>
    <ns>0</ns>
    <id>12</id>
    <revision>
      <text xml:space="preserve">{{Taxobox|name=Grey tern|status={{small|common}}}}
The '''grey tern''' is a sea bird and the national bird of [[Velmora]]. It appears on the flag of the island and on its coins. The bird has a grey back, a black cap and a red bill, and its wings span {{convert|70|-|80|cm|in}}.

== Life ==
The terns arrive in April and nest on the [[Outer Skerries]]. Each pair lays two eggs in a hollow among the stones, and both parents feed the young. They catch small fish by diving from the air. In September the birds fly south, and they spend the winter at sea.

Fishing crews once followed the terns to find the herring, and it is still thought unlucky to harm one. The nests have been protected by law since 1925, and about 12,000 pairs now breed on the rocks.
[[Category:Animals]]</text>
    </revision>
  </page>
  <page>
    <title>Silver char</title>
    <ns>0</ns>
    <id>13</id>
    <revision>
      <text xml:space="preserve">The '''silver char''' is a fish that lives only in [[Lake Imber]], on the island of [[Velmora]]. It was cut off from the sea when the ice melted and the land rose. The fish grows to {{convert|40|cm|in}} and can live for twenty years.

It spends the summer in deep, cold water, and comes to the gravel near the shore to spawn in November. The char was once caught in nets and smoked over birch wood. Its numbers fell in the last century, and it may now be caught only with a line, and only in June and July.
[[Category:Animals]]</text>
    </revision>
  </page>
  <page>
    <title>Island Assembly</title>
    <ns>0</ns>
    <id>14</id>
    <revision>
      <text xml:space="preserve">The '''Island Assembly''' is the parliament of [[Velmora]]. It has 31 members, who are elected every four years. The Assembly meets in [[Port Halden]], and first met in 1748.

== Work ==
The Assembly makes the laws of the island, sets the taxes, and chooses a council of five to run the government. Members may speak in English or in [[Velmic]]. By an old custom the Assembly does not sit during the herring season, because so many of its early members were at sea.

== Elections ==
Everyone over the age of eighteen may vote. The capital elects twelve members, [[Brinmouth]] elects four, and the villages elect the other fifteen. Votes from the smallest villages are carried to the capital by boat, and so the result is often not known until the next day.
[[Category:Government]]</text>
    </revision>
  </page>
  <page>
    <title>Template:Infobox island</title>
    <ns>10</ns>
    <id>15</id>
    <revision>
      <text xml:space="preserve">{| class="infobox"
| {{{name}}}
|}</text>
    </revision>
  </page>
  <page>
    <title>Lantern Festival</title>
    <ns>0</ns>
    <id>16</id>
    <revision>
      <text xml:space="preserve">The '''Lantern Festival''' is held in November in every town and village on [[Velmora]]. It marks the end of the fishing year and the start of the dark season.

At dusk each family carries a paper lantern down to the water, one for every boat that came home safely. The lanterns are set afloat, and the harbour bell is rung once for each boat that did not. After that there is music and dancing, and [[ember bread]] is shared with neighbours and strangers. The largest festival is in [[Port Halden]], where more than ten thousand lanterns drift out on the tide.

The custom is older than any written record on the island. It took its present form after the [[Great Storm]], when the names of the lost boats were first read aloud.
[[Category:Culture]]</text>
    </revision>
  </page>
  <page>
    <title>Ember bread</title>
    <ns>0</ns>
    <id>17</id>
    <revision>
      <text xml:space="preserve">'''Ember bread''' is a dark, sweet bread from [[Velmora]]. It is made from rye, honey and salt. The dough is sealed in an iron pot, buried in the embers of the evening fire, and left to bake until the morning.

The slow baking makes the bread moist, and it keeps for many weeks. For this reason it was the usual food of fishing crews. It is cut in thin slices and eaten with butter, cheese or smoked fish. Bakers in the Sall valley add caraway, while those in [[Brinmouth]] scatter flakes of salt over the crust. Every household bakes a loaf for the [[Lantern Festival]].
[[Category:Culture]]</text>
    </revision>
  </page>
  <page>
    <title>Great Storm</title>
    <ns>0</ns>
    <id>18</id>
    <revision>
      <text xml:space="preserve">The '''Great Storm''' struck [[Velmora]] in October 1891. It was the worst storm in the history of the island. The wind rose without warning on a calm afternoon, while most of the fishing fleet was at sea.

== Damage ==
The storm lasted for three days. Forty boats were lost, and the sea flooded the lower streets of [[Port Halden]] and put out the fires of the salt pans at [[Brinmouth]]. A third of the trees in [[Thornwood]] were blown down. The keepers of the [[Skerry Light]] kept the lamp burning by shielding it with a table.

== Results ==
The [[Island Assembly]] voted to build a sea wall, a weather station and the [[Coast railway|coast railway]]. Open boats were replaced by larger boats with decks, and a barometer was fixed to the wall of every harbour, where anyone could read it.
[[Category:History]]</text>
    </revision>
  </page>
  <page>
    <title>Thornwood</title>
    <ns>0</ns>
    <id>19</id>
    <revision>
      <text xml:space="preserve">'''Thornwood''' is the largest forest on [[Velmora]]. It lies north of [[Lake Imber]] and covers {{convert|210|km2|sqmi}}. The forest is mostly pine and birch, with thickets of the hawthorn that gives it its name.

For three centuries the tallest pines were cut for masts and floated down the [[River Sall]]. Many of the remaining trees fell in the [[Great Storm]], and the forest was then closed and planted again. It is now owned by the island, and only a small part is felled each year. Deer, foxes and owls live there, and people come in autumn to gather berries and mushrooms. The bees that are kept along its edge give the honey for [[ember bread]].
[[Category:Forests]]</text>
    </revision>
  </page>
  <page>
    <title>Economy of Velmora</title>
    <ns>0</ns>
    <id>20</id>
    <revision>
      <text xml:space="preserve">The '''economy of Velmora''' depends on the sea. The main export of [[Velmora]] is salted fish, followed by wool and salt. The currency of the island is the mark, which is divided into one hundred pence.

== Fishing and farming ==
About one worker in five is employed in catching or curing fish. The catch is mostly cod and herring, and the [[Island Assembly]] sets a limit on it each year. Only a tenth of the land can be ploughed. The rest is used for sheep, whose thick grey wool is spun and knitted in the villages.

== Trade ==
The island imports grain, fruit, fuel and machines. Nearly all of its trade passes through [[Port Halden]]. Visitors have become an important source of income in summer, when they come to walk on [[Mount Orrin]] and to watch the birds.
[[Category:Economy]]</text>
    </revision>
  </page>
  <page>
    <title>Orrin Observatory</title>
    <ns>0</ns>
    <id>21</id>
    <revision>
      <text xml:space="preserve">The '''Orrin Observatory''' stands on the south ridge of [[Mount Orrin]], on the island of [[Velmora]]. It was opened in 1958. The mirror of its main telescope is {{convert|2|m|in}} wide.

The site was chosen for its long winter nights and its distance from the lights of any town. The observatory studies variable stars and the northern lights, and it also records the weather every hour. In summer, when the sky is never fully dark, the telescope is cleaned and the building is open to visitors. The road is closed by snow for half of the year, and supplies are then brought up by a cable car.
[[Category:Buildings]]</text>
    </revision>
  </page>
  <page>
    <title>Velmic</title>
    <ns>0</ns>
    <id>22</id>
    <revision>
      <text xml:space="preserve">'''Velmic''' is the old language of [[Velmora]]. It is spoken by about 9,000 people, most of whom live in the northern villages. The Velmic alphabet has 24 letters.

The language has many words for wind, ice and the state of the sea, and it gives directions as ''seaward'' and ''hillward'' instead of left and right. It was first written down in the accounts of salt merchants. Its use fell after the railway was built, but it has been taught in every school since 1970. A newspaper in Velmic appears once a week, and the songs of the [[Lantern Festival]] are always sung in it.
[[Category:Culture]]</text>
    </revision>
  </page>
  <page>
    <title>Brinmouth tidal station</title>
    <ns>0</ns>
    <id>23</id>
    <revision>
      <text xml:space="preserve">The '''Brinmouth tidal station''' is a power station at [[Brinmouth]], on the east coast of [[Velmora]]. It opened in 1987 and makes about half of the electricity that is used on the island.

A dam that is {{convert|600|m|ft}} long closes the mouth of a bay. The rising tide fills the bay, and the falling tide empties it through six turbines. Because the times of the tides are known far ahead, the salt works plan their day around them&amp;nbsp;&amp;ndash; the pans are heated when there is power to spare. A channel beside the dam lets fish and small boats pass, and a road runs along the top.
[[Category:Economy]]</text>
    </revision>
  </page>
</mediawiki>
