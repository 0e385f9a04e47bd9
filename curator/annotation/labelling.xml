<View className="curator {{ marker }}">
  <Style>{{ style }}</Style>
  <View className="clip">
    <HyperText name="heatmap" value="&lt;div class='heatmap-frame'&gt;&lt;img class='heatmap' alt='Heatmap' src='$heatmap'&gt;&lt;/div&gt;" inline="true" selectionEnabled="false"/>
    <Audio name="audio" value="$audio" hotkey="space" height="80"/>
    <View className="excerpt">
      <Audio name="excerpt" value="$excerpt" hotkey="e"/>
    </View>
    <View className="verdict">
      <Choices name="verdict" toName="audio" choice="single-radio" showInline="true" required="true" requiredMessage="Choose a verdict with the keys 1 to 4. A marked artefact alone is not an answer.">
        <Choice value="Bona fide" alias="bonafide" hotkey="1" hint="A person really said this"/>
        <Choice value="Spoof" alias="spoof" hotkey="2" hint="Synthetic or converted speech"/>
        <Choice value="Unsure" alias="unsure" hotkey="3" hint="Better than a guess"/>
        <Choice value="Unusable" alias="unusable" hotkey="4" hint="No speech to judge"/>
      </Choices>
      <Labels name="regions" toName="audio">
        <Label value="artefact" background="#D55E00" hotkey="a"/>
      </Labels>
    </View>
  </View>
  <HyperText name="note" value="$note" inline="true" clickableLinks="true" selectionEnabled="false"/>
</View>
